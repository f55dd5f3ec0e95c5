// Adds the rows of dy, times those of x if PAIRED, to a vector. A workgroup has 16 columns, and 8 threads for each.
// For a CausalConv's gradient, the grid's second axis is the taps. Each has a vector, and pairs dy with an earlier x.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 1) const bool PAIRED = false;
layout(push_constant) uniform Arguments { RANGE; uint width; };

READS(1, float, dy);
READS(2, float, x);
WRITES(3, float, gradient);

shared float sums[128];

void main() {
  uint k = 16 * gl_WorkGroupID.x + THREAD % 16, live = k < width ? LIVE_ROWS : 0;
  uint tap = gl_WorkGroupID.y, back = gl_NumWorkGroups.y - 1 - tap;
  float sum = 0;
  for (uint row = THREAD / 16; row < live; row += 8) {
    if (back != 0 && tokens[row].position < back) continue;
    sum += dy[row * width + k] * (PAIRED ? x[(row - back) * width + k] : 1);
  }
  sums[THREAD] = sum;
  barrier();
  if (THREAD >= 16 || k >= width) return;
  for (uint i = 1; i < 8; i++) sum += sums[THREAD + 16 * i];
  gradient[tap * width + k] += sum;
}
