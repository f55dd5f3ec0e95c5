// y = x W^T + bias for many tokens, with int8 inputs and integer weights.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "product.glsl"
#include "integers.glsl"
#include "tiled.glsl"

shared uvec4 staged[2][4][TILE];  // weights or inputs, run, line
shared float factors[2][4][TILE];

// This thread's line of the next unit, which loads while the present one is multiplied.
uvec4 ahead[4];
float ahead_factors[4];

void load(uint unit) {
  if (SIDE == 0) {
    uint row = min(gl_WorkGroupID.x * TILE + LINE, rows - 1);
    load_weights(row, unit, ahead);
    EACH_RUN(run) if (ends_segment(run)) ahead_factors[run] = weight_scale(row, unit, run);
  } else {
    uint token = min(gl_WorkGroupID.y * TILE + LINE, LIVE_ROWS - 1);
    EACH_RUN(run) ahead[run] = input_run(token, unit, run);
    EACH_RUN(run) if (ends_segment(run)) ahead_factors[run] = input_step(token, unit, run);
  }
}

void main() {
  uint live = LIVE_ROWS, units = ceiling(cols, UNIT);
  if (gl_WorkGroupID.y * TILE >= live) return;
  int dots[8][4];
  precise float sums[8][4], totals[8][4];
  EACH_RESULT(i, j) dots[i][j] = 0, sums[i][j] = 0, totals[i][j] = 0;
  load(0);
  for (uint done = 0, unit = 0; done < units; done++, unit = next_unit(unit, units)) {
    EACH_RUN(run) staged[SIDE][run][LINE] = ahead[run];
    EACH_RUN(run) if (ends_segment(run)) factors[SIDE][run][LINE] = ahead_factors[run];
    barrier();
    load(min(next_unit(unit, units), units - 1));
    for (uint run = 0; run < 4; run++) {
      uvec4 inputs[4];
      EACH_DOWN(j) inputs[j] = staged[1][run][DOWN(j)];
      EACH_ACROSS(i) {
        uvec4 weights = staged[0][run][ACROSS(i)];
        EACH_DOWN(j) dots[i][j] += run_dot(weights, inputs[j]);
      }
      if (!ends_segment(run)) continue;
      float step[4];
      EACH_DOWN(j) step[j] = factors[1][run][DOWN(j)];
      EACH_ACROSS(i) {
        float scale = factors[0][run][ACROSS(i)];
        EACH_DOWN(j) sums[i][j] = add_scaled(sums[i][j], sum_of(dots[i][j]), scale, step[j]), dots[i][j] = 0;
      }
    }
    if (RUNS != 0 && unit + LANES >= units) EACH_RESULT(i, j) totals[i][j] += sums[i][j], sums[i][j] = 0;
    barrier();
  }
  float results[8][4];
  EACH_RESULT(i, j) results[i][j] = RUNS == 0 ? sum_of(dots[i][j]) : totals[i][j];
  EACH_RESULT_IN_TURN(i, j) {
    uint row = gl_WorkGroupID.x * TILE + ACROSS(i), token = gl_WorkGroupID.y * TILE + DOWN(j);
    float sum = results[i][j];
    if (RUNS == 0) sum = add_scaled(0, sum, scales[min(row, rows - 1)], steps[min(token, live - 1)]);
    finish(token, row, sum);
  }
}
