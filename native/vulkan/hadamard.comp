// The fast Hadamard transform of each `run` columns, with a norm before it if NORMED, and rounding to int8 if CODED.
// A workgroup makes a span of 512 columns, and a thread one quad. The grid is (width / 512, rows).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "rounding.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 1) const bool ALIGNED = true;
layout(constant_id = 2) const bool INVERSE = false;  // the signs come after the transform, and not before it
layout(constant_id = 3) const bool CODED = false;
layout(push_constant) uniform Arguments {
  RANGE;
  uint width, run;
  uint block;  // inputs per int8 scale; none of these blocks is in two spans
  float factor, epsilon;
};
#include "reduce.glsl"
#include "norm.glsl"

READS_QUADS(1, x)
READS_QUADS(2, signs)
WRITES(3, float, y);
WRITES(4, uint, codes);  // rows are padded with zeros to a multiple of 64
WRITES(5, float, steps);

const uint SPAN = 512;

shared vec4 quads[2][SPAN / 4];  // stages take turns on these two, so that each needs one barrier
shared uint peaks[SPAN / 16];

vec4 unnormed_quad(uint row, uint k, uint width) { return x_quad(row, k, width); }

// Columns k to k + 3, after the butterflies between spans. Each span of a run adds up the others for itself.
vec4 across_spans(uint row, uint k) {
  uint spans = ceiling(run, SPAN), own = k / SPAN % spans;
  Norm norm = norm_of(row, width);
  precise vec4 sum = vec4(0);
  for (uint span = 0; span < spans; span++) {
    uint column = k - own * SPAN + span * SPAN;
    precise vec4 v = normed_quad(row, column, width, norm);
    if (!INVERSE) v *= signs_quad(0, column, width);
    sum += bitCount(own & span) % 2 == 0 ? v : -v;
  }
  return sum;
}

// The butterflies within a span: two stages in a thread's own quad, and up to seven between threads.
vec4 within_span(vec4 quad) {
  precise vec4 v = quad;
  if (run >= 2) v = v.xxzz + v.yyww * vec4(1, -1, 1, -1);
  if (run >= 4) v = v.xyxy + v.zwzw * vec4(1, 1, -1, -1);
  for (uint distance = 1, turn = 0; 4 * distance < min(run, SPAN); distance *= 2, turn ^= 1) {
    quads[turn][THREAD] = v;
    barrier();
    v = quads[turn][THREAD ^ distance] + ((THREAD & distance) == 0 ? v : -v);
  }
  return v;
}

void store_codes(uint row, uint k, vec4 v) {
  uint own = min(k, width - 1) % SPAN / block, depth = ceiling(width, 64) * 64;
  if (THREAD < SPAN / 16) peaks[THREAD] = 0;
  barrier();
  atomicMax(peaks[own], peak_bits(v));
  barrier();
  vec2 scales = int8_scales(peaks[own]);
  if (k < depth) codes[(row * depth + k) / 4] = int8_bytes(v, scales.x);
  if (k < width && k % block == 0) steps[row * ceiling(width, block) + k / block] = scales.y;
}

void main() {
  uint row = gl_WorkGroupID.y, k = 4 * gl_GlobalInvocationID.x;
  if (row >= LIVE_ROWS) return;
  precise vec4 v = within_span(across_spans(row, k)) * factor;
  if (INVERSE) v *= signs_quad(0, k, width);
  [[unroll]] for (uint i = 0; i < 4; i++) if (k + i < width) y[row * width + k + i] = v[i];
  if (CODED) store_codes(row, k, v);
}
