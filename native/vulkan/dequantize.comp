// The floats that int8 codes stand for. The grid is (width / 128, rows, inputs), as a row may hold several inputs.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "rounding.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { RANGE; uint width, block; };

READS(1, uint, codes);
READS(2, float, steps);
WRITES(3, float, y);

void main() {
  uint k = gl_GlobalInvocationID.x, row = gl_WorkGroupID.y * gl_NumWorkGroups.z + gl_WorkGroupID.z;
  if (gl_WorkGroupID.y >= LIVE_ROWS || k >= width) return;
  int code = unpack_bytes(codes[row * ceiling(width, 64) * 16 + k / 4])[k % 4];
  y[row * width + k] = code * steps[row * ceiling(width, block) + k / block];
}
