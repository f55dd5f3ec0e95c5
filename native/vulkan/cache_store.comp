// Writes each token's keys, after their norm and RoPE, and its values to the cache. A thread has one quad of both.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Arguments {
  RANGE;
  uint head_dim, turned, kv_heads, tiles, first_track, tracks;
  float epsilon, query_scale, direction;
};
#include "heads.glsl"
#include "rounding.glsl"
#include "shares.glsl"
#include "cache.glsl"

void main() {
  uint token = gl_WorkGroupID.y, kv_head = gl_GlobalInvocationID.x / QUADS, quad = gl_GlobalInvocationID.x % QUADS;
  if (token >= LIVE_ROWS || kv_head >= kv_heads || track_of(token, kv_head) >= tracks) return;
  Head key = head_of(KEYS, token, token * kv_heads + kv_head);
  [[loop]] for (uint side = KEYS; side <= VALUES; side++)
    store(track_of(token, kv_head), side, tokens[token].position, quad, encoded(side, key, quad));
}
