// Adds up the shares of a token's attention. A thread has one quad of one head.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "window.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Arguments { RANGE; uint head_dim, heads, splits, window; };

READS(1, vec4, shares);
WRITES(2, float, y);

void main() {
  uint quads = ceiling(head_dim, 4), head = gl_GlobalInvocationID.x / quads, quad = gl_GlobalInvocationID.x % quads;
  if (gl_WorkGroupID.y >= LIVE_ROWS || head >= heads) return;
  uint token = first + gl_WorkGroupID.y, position = tokens[token].position;
  uint used = min(splits, position / 32 - oldest_key(position, window) / 32 + 1);
  uint start = (gl_WorkGroupID.y * heads + head) * splits * (quads + 1);
  float top = LOWEST, total = 0;
  vec4 sum = vec4(0);
  for (uint split = 0; split < used; split++) top = max(top, shares[start + split * (quads + 1) + quads].x);
  for (uint split = 0; split < used; split++) {
    vec4 stats = shares[start + split * (quads + 1) + quads];
    float weight = exp(stats.x - top);
    total += weight * stats.y;
    sum += weight * shares[start + split * (quads + 1) + quad];
  }
  [[unroll]] for (uint i = 0; i < 4; i++)
    if (4 * quad + i < head_dim) y[(token * heads + head) * head_dim + 4 * quad + i] = sum[i] / total;
}
