// y = x W^T + bias for many tokens, with int8 inputs and integer weights.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "product.glsl"
#include "integers.glsl"
#include "tiled.glsl"
#include "int8_lines.glsl"

shared uvec4 staged[4][LINES];
shared float factors[4][LINES];

void main() {
  if (!find_share(TILE_ROWS, TILE_TOKENS)) return;
  uint units = ceiling(cols, UNIT);
  int dots[OWN_ACROSS][OWN_DOWN];
  precise float sums[OWN_ACROSS][OWN_DOWN], totals[OWN_ACROSS][OWN_DOWN];
  EACH_RESULT(i, j) dots[i][j] = 0, sums[i][j] = 0, totals[i][j] = 0;
  load(0);
  for (uint done = 0, unit = 0; done < units; done++, unit = unit_after(unit, units)) {
    EACH_LINE(own, line) EACH_RUN(run) {
      staged[run][line] = ahead[own][run];
      if (ends_segment(run)) factors[run][line] = ahead_factors[own][run];
    }
    barrier();
    load(unit_after(unit, units));
    [[loop]] for (uint run = 0; run < 4; run++) {
      uvec4 inputs[OWN_DOWN];
      EACH_DOWN(j) inputs[j] = staged[run][TILE_ROWS + DOWN(j)];
      EACH_ACROSS(i) {
        uvec4 weights = staged[run][ACROSS(i)];
        EACH_DOWN(j) dots[i][j] += run_dot(weights, inputs[j]);
      }
      if (!ends_segment(run)) continue;
      float step[OWN_DOWN];
      EACH_DOWN(j) step[j] = factors[run][TILE_ROWS + DOWN(j)];
      EACH_ACROSS(i) {
        float scale = factors[run][ACROSS(i)];
        EACH_DOWN(j) sums[i][j] = add_scaled(sums[i][j], sum_of(dots[i][j]), scale, step[j]), dots[i][j] = 0;
      }
    }
    if (RUNS != 0 && ends_lane(unit, units)) EACH_RESULT(i, j) totals[i][j] += sums[i][j], sums[i][j] = 0;
    barrier();
  }
  if (RUNS == 0) EACH_RESULT(i, j) totals[i][j] = sum_of(dots[i][j]);
  FINISH_EACH(finish_scaled, totals)
}
