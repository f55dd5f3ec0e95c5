// y = x W^T + bias for many tokens and f16 weights, on matrix hardware. A unit is 32 inputs.
// It rounds x to f16, and the device chooses the order of the f32 sums. So its results are not the GEMV's.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
layout(constant_id = 3) const bool ALIGNED = true;
#include "product.glsl"
#include "matrix.glsl"
#include "tiled.glsl"
#include "fragments.glsl"

READS_QUADS(3, x)

#define EACH_QUAD(quad) [[unroll]] for (uint quad = 0; quad < 8; quad++)

uvec2 ahead[OWN_LINES][8];  // the next unit, which loads while the present one is multiplied

uvec2 halves_of(vec4 quad) {
  vec4 v = clamp(quad, -65504.0, 65504.0);
  return uvec2(packHalf2x16(v.xy), packHalf2x16(v.zw));
}

uvec2 weight_halves(uint row, uint k) {
  return ALIGNED && k < cols ? words2[(row * cols + k) / 4] : halves_of(weight_quad(row, k, 1));
}

void load(uint unit) {
  EACH_LINE(own, line) {
    if (line < TILE_ROWS) {
      EACH_QUAD(quad) ahead[own][quad] = weight_halves(weight_row(line), 32 * unit + 4 * quad);
    } else {
      uint row = input_row(line - TILE_ROWS);
      EACH_QUAD(quad) ahead[own][quad] = halves_of(x_quad(row, 32 * unit + 4 * quad, cols));
    }
  }
}

void main() {
  if (!find_share(TILE_ROWS, TILE_TOKENS)) return;
  SUMS(float) sums[FRAGMENTS_ACROSS][FRAGMENTS_DOWN];
  EACH_FRAGMENT(i, j) sums[i][j] = SUMS(float)(0);
  load(0);
  for (uint unit = 0; 32 * unit < cols; unit++) {
    EACH_LINE(own, line) [[unroll]] for (uint i = 0; i < 4; i++)
      stage(line, i, uvec4(ahead[own][2 * i], ahead[own][2 * i + 1]));
    barrier();
    load(unit + 1);
    [[unroll]] for (uint term = 0; term < 32; term += K) {
      MULTIPLY(float16_t, term / 2, sums)
    }
    barrier();
  }
  FINISH_FRAGMENTS(finish, sums)
}
