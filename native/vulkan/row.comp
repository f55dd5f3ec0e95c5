// The work between two products, on one row: a sum or an activation, then a norm, then rounding to int8.
// Each stage is optional and writes its own result. Decoding waits on barriers, and this takes one instead of three.
// The grid is (heads, rows): a norm of each head sees the heads as rows.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x_id = 0) in;
#include "activation.glsl"
#include "reduce.glsl"
#include "rounding.glsl"

layout(constant_id = 1) const bool ALIGNED = true;
layout(constant_id = 2) const bool PAIRED = false;  // `other` is added to x, or multiplies its activation
layout(constant_id = 3) const bool NORMED = false;
layout(constant_id = 4) const bool CENTRED = false;
layout(constant_id = 5) const bool CODED = false;
layout(push_constant) uniform Arguments { RANGE; uint width; float epsilon; };

READS_QUADS(1, x)
READS_QUADS(2, other)
READS_QUADS(3, gain)
READS_QUADS(4, shift)
WRITES(5, float, mixed);
WRITES(6, float, normed);
WRITES(7, uint, codes);  // rows are padded with zeros to a multiple of 64
WRITES(8, float, steps);

#define ROW FLAT_GROUP
#define EACH_QUAD(k, end) for (uint k = 4 * THREAD; k < end; k += 4 * gl_WorkGroupSize.x)

// Later passes compute the earlier stages again, which costs less than reading them back.
vec4 mixed_at(uint k) {
  precise vec4 v = x_quad(ROW, k, width);
  if (FUNCTION != NO_FUNCTION) v = vec4(activated(v.x), activated(v.y), activated(v.z), activated(v.w));
  if (PAIRED) v = FUNCTION == NO_FUNCTION ? v + other_quad(ROW, k, width) : v * other_quad(ROW, k, width);
  return v;
}

vec4 centred_at(uint k, float mean) {
  precise vec4 v = mixed_at(k);
  if (CENTRED) v = mix(v - mean, vec4(0), greaterThanEqual(k + uvec4(0, 1, 2, 3), uvec4(width)));
  return v;
}

vec4 normed_at(uint k, float mean, float factor) {
  precise vec4 v = centred_at(k, mean);
  if (NORMED) v = v * factor * gain_quad(0, k, width);
  if (CENTRED) v += shift_quad(0, k, width);
  return v;
}

void main() {
  if (gl_WorkGroupID.y >= LIVE_ROWS) return;
  precise float mean = 0, squares = 0, factor = 1;
  if (CENTRED) {
    EACH_QUAD(k, width) mean = add_products(mean, mixed_at(k), vec4(1));
    mean = group_sum(mean) / width;
  }
  if (NORMED) {
    EACH_QUAD(k, width) {
      vec4 v = centred_at(k, mean);
      squares = add_products(squares, v, v);
    }
    factor = inversesqrt(group_sum(squares) / width + epsilon);
  }
  uint peak = 0;
  EACH_QUAD(k, width) {
    vec4 before = mixed_at(k), after = normed_at(k, mean, factor);
    peak = max(peak, peak_bits(after));
    [[unroll]] for (uint i = 0; i < 4; i++) {
      if (!ALIGNED && k + i >= width) continue;
      if (PAIRED || FUNCTION != NO_FUNCTION) mixed[ROW * width + k + i] = before[i];
      if (NORMED) normed[ROW * width + k + i] = after[i];
    }
  }
  if (!CODED) return;
  vec2 scales = int8_scales(group_max(peak));
  uint depth = ceiling(width, 64) * 64;
  EACH_QUAD(k, depth)
    codes[(ROW * depth + k) / 4] = pack_bytes(ivec4(int8_codes(normed_at(k, mean, factor), scales.x)));
  if (THREAD == 0) steps[ROW] = scales.y;
}
