// One token's attention over a share of the tiles that it sees: numbers split, split + 16, and so on. The shares never
// depend on the batch, and they give a single token enough workgroups to fill a GPU. attention_join adds them up.
// A workgroup has 4 neighbouring heads, which mostly read the same keys, and 32 threads for each: first one for each
// key of a tile, then one for each quad of the result. The grid is (heads / 4, tokens, splits).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "rounding.glsl"
#include "window.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 1) const bool ALIGNED = true;
layout(constant_id = 3) const uint OWN_QUADS = 1;  // of the result, for each thread
layout(constant_id = 4) const bool SLOPED = false;
layout(push_constant) uniform Arguments {
  RANGE;
  uint head_dim, heads, kv_heads, tiles, first_track, tracks, splits, window;
  float factor;
};
#include "cache.glsl"

READS_QUADS(1, queries)
READS(2, uint, cache);
READS(2, uvec2, cache2);
READS(2, vec4, cache4);
READS(3, float, slopes);
// (tokens, heads, splits, quads + 1): the weighted values, then the top score and the weights' sum
WRITES(4, vec4, shares);

shared float scores[4][TILE], weights[4][TILE];

vec4 cached(uint tile, uint side, uint position, uint quad) {
  uint at = tile + quad_offset(side, position, quad);
  if (FORMAT == F32) return cache4[at / 4];
  if (FORMAT == I8) return vec4(unpack_bytes(cache[at])) * uintBitsToFloat(cache[tile + scale_offset(side, position)]);
  uvec2 pairs = cache2[at / 2];
  return vec4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y));
}

#define EACH_OWN(i, quad) [[unroll]] for (uint i = 0, quad = lane; i < OWN_QUADS; i++, quad += TILE)

void main() {
  if (gl_WorkGroupID.y >= LIVE_ROWS) return;
  uint token = first + gl_WorkGroupID.y, position = tokens[token].position, split = gl_WorkGroupID.z;
  uint oldest = oldest_key(position, window), first_start = (oldest / TILE + split) * TILE;
  if (first_start > position) return;
  uint team = THREAD / TILE, lane = THREAD % TILE, head = 4 * gl_WorkGroupID.x + team;
  uint track = track_of(token, head / (heads / kv_heads));
  bool works = head < heads && track < tracks;

  float top = LOWEST, total = 0;
  vec4 sums[OWN_QUADS];
  EACH_OWN(i, quad) sums[i] = vec4(0);
  for (uint start = first_start; start <= position; start += splits * TILE) {
    uint tile = tile_start(track, start), count = works ? min(TILE, position + 1 - start) : 0;
    uint skipped = max(oldest, start) - start;  // the window has left these keys behind
    float score = LOWEST;
    if (lane >= skipped && lane < count) {
      score = 0;
      for (uint quad = 0; quad < QUADS; quad++) {
        vec4 query = queries_quad(token * heads + head, 4 * quad, head_dim);
        score = add_products(score, query, cached(tile, KEYS, lane, quad));
      }
      score = score * factor - (SLOPED ? slopes[head] * (position - start - lane) : 0);
    }
    scores[team][lane] = score;
    barrier();
    float old_top = top;
    for (uint key = skipped; key < count; key++) top = max(top, scores[team][key]);
    weights[team][lane] = exp(score - top);
    barrier();
    float shrink = exp(max(old_top - top, -200.0));
    total *= shrink;
    EACH_OWN(i, quad) sums[i] *= shrink;
    for (uint key = skipped; key < count; key++) {
      float weight = weights[team][key];
      total += weight;
      EACH_OWN(i, quad) sums[i] += weight * cached(tile, VALUES, key, min(quad, QUADS - 1));
    }
  }
  if (!works) return;
  uint share = ((gl_WorkGroupID.y * heads + head) * splits + split) * (QUADS + 1);
  EACH_OWN(i, quad) if (quad < QUADS) shares[share + quad] = sums[i];
  if (lane == 0) shares[share + QUADS] = vec4(top, total, 0, 0);
}
