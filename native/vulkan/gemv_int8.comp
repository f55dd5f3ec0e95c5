// y = x W^T + bias for a few tokens, with int8 inputs and integer weights.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#extension GL_KHR_shader_subgroup_arithmetic : require
#include "product.glsl"
#include "integers.glsl"
#include "narrow.glsl"

shared int of_team[TEAMS][ROWS * MOST_TOKENS];

// As team_sum. Integers may be added in any order, so subgroups do it, whichever teams or parts of one they hold.
int team_dot(int dots[MOST_TOKENS][ROWS]) {
  if (LANE < ROWS * TOKENS) of_team[TEAM][LANE] = 0;
  barrier();
  for (uint team = subgroupMin(TEAM), last = subgroupMax(TEAM); team <= last; team++) {
    EACH_TOKEN(n) EACH_ROW(r) {
      int sum = subgroupAdd(team == TEAM ? dots[n][r] : 0);
      if (subgroupElect()) atomicAdd(of_team[team][n * ROWS + r], sum);
    }
  }
  barrier();
  return of_team[TEAM][LANE % (ROWS * TOKENS)];
}

void main() {
  if (!find_share(TEAMS * ROWS, TOKENS)) return;
  uint input_rows[MOST_TOKENS];
  EACH_TOKEN(n) input_rows[n] = input_row(n);
  int dots[MOST_TOKENS][ROWS];
  float sums[MOST_TOKENS][ROWS];
  EACH_TOKEN(n) EACH_ROW(r) dots[n][r] = 0, sums[n][r] = 0;
  for (uint unit = LANE; unit * UNIT < cols; unit += LANES) {
    uvec4 weights[ROWS][4];
    EACH_ROW(r) load_weights(weight_row(FIRST_ROW + r), unit, weights[r]);
    EACH_TOKEN(n) EACH_RUN(run) {
      uvec4 inputs = input_run(input_rows[n], unit, run);
      EACH_ROW(r) dots[n][r] += run_dot(weights[r][run], inputs);
      if (!ends_segment(run)) continue;
      float step = input_step(input_rows[n], unit, run);
      EACH_ROW(r) {
        float scale = weight_scale(weight_row(FIRST_ROW + r), unit, run);
        sums[n][r] = add_scaled(sums[n][r], sum_of(dots[n][r]), scale, step);
        dots[n][r] = 0;
      }
    }
  }
  uint token = LANE / ROWS, row = FIRST_ROW + LANE % ROWS;
  float sum;
  if (RUNS != 0) sum = team_sum(sums);
  else sum = add_scaled(0, sum_of(team_dot(dots)), scales[weight_row(row)], steps[input_row(token)]);
  if (LANE < ROWS * TOKENS) finish(token, row, sum);
}
