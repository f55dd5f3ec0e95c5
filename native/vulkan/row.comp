// The work between two products, on one row: an activation, then a norm, then rounding to int8. Each is optional.
// The grid is (inputs, rows): a row may hold several inputs, each `width` wide and rounded alone.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 1) const bool ALIGNED = true;
layout(constant_id = 2) const bool GATED = false;
layout(constant_id = 5) const bool CODED = false;
layout(push_constant) uniform Arguments { RANGE; uint width; float epsilon; };
#include "activation.glsl"
#include "reduce.glsl"
#include "rounding.glsl"
#include "norm.glsl"

READS_QUADS(1, x)
READS_QUADS(2, up)
WRITES(3, float, y);
WRITES(4, uint, codes);  // rows are padded with zeros to a multiple of 64
WRITES(5, float, steps);

vec4 unnormed_quad(uint row, uint k, uint width) {
  precise vec4 v = x_quad(row, k, width);
  if (FUNCTION != NO_FUNCTION) v = vec4(activated(v.x), activated(v.y), activated(v.z), activated(v.w));
  if (GATED) v *= up_quad(row, k, width);
  return v;
}

void main() {
  if (gl_WorkGroupID.y >= LIVE_ROWS) return;
  uint row = FLAT_GROUP, peak = 0;
  Norm norm = norm_of(row, width);
  EACH_OWN_QUAD(k, width) {
    vec4 v = normed_quad(row, k, width, norm);
    peak = max(peak, peak_bits(v));
    [[unroll]] for (uint i = 0; i < 4; i++) if (NORMED && (ALIGNED || k + i < width)) y[row * width + k + i] = v[i];
  }
  if (!CODED) return;
  vec2 scales = int8_scales(group_max(peak));
  uint depth = ceiling(width, 64) * 64;
  EACH_OWN_QUAD(k, depth) codes[(row * depth + k) / 4] = int8_bytes(normed_quad(row, k, width, norm), scales.x);
  if (THREAD == 0) steps[row] = scales.y;
}
