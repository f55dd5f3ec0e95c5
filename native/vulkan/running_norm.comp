// BatchNorm on stored statistics.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { RANGE; uint width; float epsilon; };

READS(1, float, x);
READS(2, float, gain);
READS(3, float, shift);
READS(4, float, mean);
READS(5, float, variance);
WRITES(6, float, y);

void main() {
  uint k = gl_GlobalInvocationID.x, at = gl_WorkGroupID.y * width + k;
  if (gl_WorkGroupID.y >= LIVE_ROWS || k >= width) return;
  y[at] = (x[at] - mean[k]) * inversesqrt(variance[k] + epsilon) * gain[k] + shift[k];
}
