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

// `line` is this thread's row of the weights or of the inputs.
void load(uint line, uint unit) {
  if (SIDE == 0) {
    load_weights(line, unit, ahead);
    EACH_RUN(run) if (ends_segment(run)) ahead_factors[run] = weight_scale(line, unit, run);
  } else {
    EACH_RUN(run) ahead[run] = input_run(line, unit, run);
    EACH_RUN(run) if (ends_segment(run)) ahead_factors[run] = input_step(line, unit, run);
  }
}

void main() {
  if (!find_share(TILE, TILE)) return;
  uint line = SIDE == 0 ? weight_row(LINE) : input_row(LINE), units = ceiling(cols, UNIT);
  int dots[8][4];
  precise float sums[8][4], totals[8][4];
  EACH_RESULT(i, j) dots[i][j] = 0, sums[i][j] = 0, totals[i][j] = 0;
  load(line, 0);
  for (uint done = 0, unit = 0; done < units; done++, unit = next_unit(unit, units)) {
    EACH_RUN(run) staged[SIDE][run][LINE] = ahead[run];
    EACH_RUN(run) if (ends_segment(run)) factors[SIDE][run][LINE] = ahead_factors[run];
    barrier();
    load(line, min(next_unit(unit, units), units - 1));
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
    float sum = results[i][j];
    if (RUNS == 0) sum = add_scaled(0, sum, scales[weight_row(ACROSS(i))], steps[input_row(DOWN(j))]);
    finish(DOWN(j), ACROSS(i), sum);
  }
}
