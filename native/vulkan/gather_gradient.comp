// Adds each row of dy to the table's row at its token's id or position. The grid's second axis deals out the table's
// rows, so one thread makes all additions to an element, in the tokens' order.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { RANGE; uint rows, cols, first_row, by_position; };

READS(1, float, dy);
WRITES(2, float, gradient);

void main() {
  uint k = gl_GlobalInvocationID.x, live = k < cols ? LIVE_ROWS : 0;
  for (uint token = 0; token < live; token++) {
    uint row = (by_position != 0 ? tokens[token].position : tokens[token].id) - first_row;
    if (row < rows && row % gl_NumWorkGroups.y == gl_WorkGroupID.y) gradient[row * cols + k] += dy[token * cols + k];
  }
}
