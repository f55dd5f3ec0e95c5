// For each row: the weighted loss, and the log of the softmax's sum.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x_id = 0) in;
#include "reduce.glsl"

layout(push_constant) uniform Arguments { RANGE; uint width, count; };

READS(1, float, logits);
READS(2, float, targets);  // `count` classes, then their weights
WRITES(3, vec2, y);

void main() {
  uint row = gl_WorkGroupID.y;
  if (row >= LIVE_ROWS) return;
  float top = LOWEST, total = 0, loss = 0;
  for (uint k = THREAD; k < width; k += gl_WorkGroupSize.x) top = max(top, logits[row * width + k]);
  top = group_max(top);
  for (uint k = THREAD; k < width; k += gl_WorkGroupSize.x) total += exp(logits[row * width + k] - top);
  float shift = top + log(group_sum(total));
  if (THREAD != 0) return;
  for (uint at = 2 * row * count; at < (2 * row + 1) * count; at++)
    loss += targets[at + count] * (shift - logits[row * width + uint(targets[at])]);
  y[row] = vec2(loss, shift);
}
