// Merges the shares of a token's attention. A thread has one quad of one head.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "shares.glsl"
#include "window.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Arguments { RANGE; uint head_dim, heads, splits, window; };

READS(1, vec4, shares);
WRITES(2, float, y);

void main() {
  uint quads = ceiling(head_dim, 4), head = gl_GlobalInvocationID.x / quads, quad = gl_GlobalInvocationID.x % quads;
  if (gl_WorkGroupID.y >= LIVE_ROWS || head >= heads) return;
  uint token = first + gl_WorkGroupID.y, position = tokens[token].position;
  Share whole = NO_SHARE;
  [[unroll]] for (uint split = 0; split < SPLITS; split++) {
    if (split_start(split, oldest_key(position, window)) > position) continue;
    uint start = ((gl_WorkGroupID.y * heads + head) * splits + split) * (quads + 1);
    whole = merged(whole, Share(shares[start + quads].x, shares[start + quads].y, shares[start + quad]));
  }
  [[unroll]] for (uint i = 0; i < 4; i++)
    if (4 * quad + i < head_dim) y[(token * heads + head) * head_dim + 4 * quad + i] = result_of(whole)[i];
}
