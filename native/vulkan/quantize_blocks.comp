// Rounds x to int8 with one scale for each block, a multiple of 16 inputs. A thread makes 16 codes.
// The grid is (codes / 512, rows, inputs): a row may hold several inputs, each `width` wide and rounded alone.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "rounding.glsl"

layout(local_size_x = 32) in;
layout(constant_id = 1) const bool ALIGNED = true;
layout(push_constant) uniform Arguments { RANGE; uint width, block; };

READS_QUADS(1, x)
WRITES(2, uvec4, codes);  // rows are padded with zeros to a multiple of 64
WRITES(3, float, steps);

void main() {
  uint row = gl_WorkGroupID.y * gl_NumWorkGroups.z + gl_WorkGroupID.z;
  uint start = 16 * gl_GlobalInvocationID.x, depth = ceiling(width, 64) * 64;
  if (gl_WorkGroupID.y >= LIVE_ROWS || start >= depth) return;
  uint own = start / block, peak = 0;
  for (uint k = own * block; k < min((own + 1) * block, width); k += 4)
    peak = max(peak, peak_bits(x_quad(row, k, width)));
  vec2 scales = int8_scales(peak);
  uvec4 run;
  [[unroll]] for (uint i = 0; i < 4; i++) run[i] = int8_bytes(x_quad(row, start + 4 * i, width), scales.x);
  codes[(row * depth + start) / 16] = run;
  if (start % block == 0 && start < width) steps[row * ceiling(width, block) + own] = scales.y;
}
