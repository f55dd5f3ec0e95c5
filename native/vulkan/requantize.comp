// Rounds latents to the layout of codes.glsl under their stored scales. A thread makes one bundle, and a workgroup
// counts the codes that it changed.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
#include "reduce.glsl"
#include "rounding.glsl"

layout(constant_id = 2) const uint FORMAT = T1_58;
layout(push_constant) uniform Arguments { RANGE; uint rows, cols, group, first_row, scale_rows, divide, first_sum; };
#include "codes.glsl"

#include "latents.glsl"
READS(2, float, stored);
WRITES(3, uint, words);
WRITES(4, float, scales);
WRITES(5, float, changes);

// The host rounds latents again when it packs them, and must break ties alike.
int code_of(float latent, float scale) {
  float size = abs(scale);
  int side = scale < 0 ? -1 : 1;
  if (FORMAT == T1_58) return (int(latent > 0.5 * size) - int(latent < -0.5 * size)) * side;
  size = size == 0 ? 1 : size;
  if (abs(latent) < 0.25 * size) return 0;  // this and the clamp keep the quotient a normal number
  int code = int(roundEven(divided(clamp(latent, -256 * size, 256 * size), size))) * side;
  return clamp(code, LOWEST_CODE, HIGHEST_CODE);
}

void main() {
  uint at = FLAT_GROUP * 128 + THREAD, row = at / row_bundles(cols), start = at % row_bundles(cols) * BUNDLE_CODES;
  if (FLAT_GROUP * 128 >= rows * row_bundles(cols)) return;
  uvec3 bundle = uvec3(0);
  uint changed = 0, groups = ceiling(cols, group);
  if (row < rows && start < cols) {
    float scale = stored[(first_row + row) % scale_rows * groups + start / group];
    scale = divide != 0 ? divided(1, scale) : scale;
    if (start % group == 0) scales[row * groups + start / group] = scale;
    uvec3 old = BUNDLE(words, at);
    [[loop]] for (uint i = 0; i < BUNDLE_CODES; i++) {
      if (start + i < cols) bundle |= placed(code_of(latent_at(row * cols + start + i), scale), i);
      changed += uint(code_in(bundle ^ old, i) != 0);
    }
  }
  if (row < rows) SET_BUNDLE(words, at, bundle);
  float count = group_sum(float(changed));
  if (THREAD == 0) changes[first_sum + FLAT_GROUP] = count;
}
