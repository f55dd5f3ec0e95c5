// Writes each token's keys and values to the cache. A thread has one quad of both.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "rounding.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 1) const bool ALIGNED = true;
layout(push_constant) uniform Arguments { RANGE; uint head_dim, kv_heads, tiles, first_track, tracks; };
#include "cache.glsl"

READS_QUADS(1, keys)
READS_QUADS(2, values)
WRITES(3, uint, cache);

vec4 new_quad(uint side, uint head, uint quad) {
  return side == KEYS ? keys_quad(head, 4 * quad, head_dim) : values_quad(head, 4 * quad, head_dim);
}

void main() {
  uint token = gl_WorkGroupID.y, kv_head = gl_GlobalInvocationID.x / QUADS, quad = gl_GlobalInvocationID.x % QUADS;
  if (token >= LIVE_ROWS || kv_head >= kv_heads || track_of(token, kv_head) >= tracks) return;
  uint position = tokens[token].position, tile = tile_start(track_of(token, kv_head), position);
  [[unroll]] for (uint side = KEYS; side <= VALUES; side++) {
    vec4 v = new_quad(side, token * kv_heads + kv_head, quad);
    uvec4 stored = FORMAT == F32 ? floatBitsToUint(v) : uvec4(pack_f16(v.xy), pack_f16(v.zw), 0, 0);
    if (FORMAT == I8) {
      uint peak = 0;
      for (uint i = 0; i < QUADS; i++) peak = max(peak, peak_bits(new_quad(side, token * kv_heads + kv_head, i)));
      vec2 scales = int8_scales(peak);
      stored.x = pack_bytes(ivec4(int8_codes(v, scales.x)));
      if (quad == 0) cache[tile + scale_offset(side, position)] = floatBitsToUint(scales.y);
    }
    [[unroll]] for (uint i = 0; i < QUAD_WORDS; i++) cache[tile + quad_offset(side, position, quad) + i] = stored[i];
  }
}
