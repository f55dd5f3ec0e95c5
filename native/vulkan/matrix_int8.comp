// gemm_int8 on matrix hardware. Its integer sums are exact and it adds their scaled values in the same order, so it
// gives the same bits. A segment, the inputs under one pair of scales, must be a multiple of K.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "product.glsl"
#include "integers.glsl"
#include "tiled.glsl"
#include "int8_lines.glsl"
#include "fragments.glsl"

shared float factors[4 * LINES];

SUMS(int) dots[FRAGMENTS_ACROSS][FRAGMENTS_DOWN];
SUMS(float) sums[FRAGMENTS_ACROSS][FRAGMENTS_DOWN], totals[FRAGMENTS_ACROSS][FRAGMENTS_DOWN];

#define EACH_ELEMENT(e, fragment) [[unroll]] for (int e = 0; e < fragment.length(); e++)

// As sum_of, for a whole fragment.
SUMS(float) sums_of(SUMS(int) dots) { return SUMS(float)(dots) * (1.0 / (1 << 8 - BITS)); }

// Moves `dots` into `sums`. A stride of 0 repeats the scales down a fragment, and the steps across it.
void end_segment(uint run) {
  EACH_FRAGMENT(i, j) {
    SUMS(float) scale, step, found = sums_of(dots[i][j]);
    coopMatLoad(scale, factors, run * LINES + ROW_OF(i), 0, BY_ROWS);
    coopMatLoad(step, factors, run * LINES + TILE_ROWS + TOKEN_OF(j), 0, BY_COLUMNS);
    EACH_ELEMENT(e, found) sums[i][j][e] = add_scaled(sums[i][j][e], found[e], scale[e], step[e]);
    dots[i][j] = SUMS(int)(0);
  }
}

void end_lane() {
  EACH_FRAGMENT(i, j) {
    EACH_ELEMENT(e, sums[i][j]) totals[i][j][e] = added(totals[i][j][e], sums[i][j][e]);
    sums[i][j] = SUMS(float)(0);
  }
}

void main() {
  if (!find_share(TILE_ROWS, TILE_TOKENS)) return;
  uint units = ceiling(cols, UNIT);
  EACH_FRAGMENT(i, j) dots[i][j] = SUMS(int)(0), sums[i][j] = SUMS(float)(0), totals[i][j] = SUMS(float)(0);
  load(0);
  for (uint done = 0, unit = 0; done < units; done++, unit = unit_after(unit, units)) {
    EACH_LINE(own, line) EACH_RUN(run) {
      stage(line, run, ahead[own][run]);
      if (ends_segment(run)) factors[run * LINES + line] = ahead_factors[own][run];
    }
    barrier();
    load(unit_after(unit, units));
    [[loop]] for (uint end = K; end <= UNIT; end += K) {
      MULTIPLY(int8_t, (end - K) / 4, dots)
      if (end % 16 == 0 && ends_segment(end / 16 - 1)) end_segment(end / 16 - 1);
    }
    if (RUNS != 0 && ends_lane(unit, units)) end_lane();
    barrier();
  }
  if (RUNS == 0) EACH_FRAGMENT(i, j) totals[i][j] = sums_of(dots[i][j]);
  FINISH_FRAGMENTS(finish_scaled, totals)
}
