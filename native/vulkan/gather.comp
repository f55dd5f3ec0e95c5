// y = the table's row at each token's id or position, if this part of the table has it.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { RANGE; uint rows, cols, group, first_row, by_position; };
const bool ALIGNED = false;
#include "matrix.glsl"

WRITES(3, float, y);

void main() {
  uint k = gl_GlobalInvocationID.x, token = gl_WorkGroupID.y;
  if (token >= LIVE_ROWS || k >= cols) return;
  uint row = (by_position != 0 ? tokens[token].position : tokens[token].id) - first_row;
  if (row < rows) y[token * cols + k] = weight_at(row, k);
}
