// The logits' gradient: softmax times the sum of the targets' weights, less each class's own.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { RANGE; uint width, count; };

READS(1, float, logits);
READS(2, float, targets);
READS(3, vec2, loss);
WRITES(4, float, y);

void main() {
  uint k = gl_GlobalInvocationID.x, row = gl_WorkGroupID.y;
  if (row >= LIVE_ROWS || k >= width) return;
  float total = 0, own = 0;
  for (uint at = 2 * row * count; at < (2 * row + 1) * count; at++) {
    total += targets[at + count];
    own += uint(targets[at]) == k ? targets[at + count] : 0;
  }
  y[row * width + k] = exp(logits[row * width + k] - loss[row].y) * total - own;
}
