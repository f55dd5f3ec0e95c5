// A HeadNorm or a Rope on its own, whose input is bound as `queries`. A thread has one quad of one head.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Arguments { RANGE; uint heads, head_dim, turned; float epsilon, query_scale, direction; };
#include "heads.glsl"

WRITES(1, float, y);

void main() {
  uint token = gl_WorkGroupID.y, head = gl_GlobalInvocationID.x / QUADS, quad = gl_GlobalInvocationID.x % QUADS;
  if (token >= LIVE_ROWS || head >= heads) return;
  uint row = token * heads + head;
  vec4 v = quad_of(head_of(QUERIES, token, row), quad);
  [[unroll]] for (uint i = 0; i < 4; i++) if (4 * quad + i < head_dim) y[row * head_dim + 4 * quad + i] = v[i];
}
