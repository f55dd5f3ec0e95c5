// The gradients of a WeightedSum's x and routes, side by side. A workgroup has one choice of one row.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
#include "reduce.glsl"

layout(push_constant) uniform Arguments { RANGE; uint width, chosen; };

READS(1, float, x);
READS(2, float, routes);
READS(3, float, dy);
WRITES(4, float, y);

void main() {
  uint row = gl_WorkGroupID.y, choice = gl_WorkGroupID.x, start = row * chosen * (width + 2);
  if (row >= LIVE_ROWS) return;
  float probability = routes[(2 * row + 1) * chosen + choice], sum = 0;
  for (uint k = THREAD; k < width; k += 128) {
    y[start + choice * width + k] = probability * dy[row * width + k];
    sum += x[(row * chosen + choice) * width + k] * dy[row * width + k];
  }
  sum = group_sum(sum);
  if (THREAD < 2) y[start + chosen * (width + THREAD) + choice] = THREAD == 0 ? 0 : sum;
}
