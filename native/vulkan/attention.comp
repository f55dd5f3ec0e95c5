// Attention for TOKENS neighbouring tokens, which read each key and value once for all of them.
// A workgroup has 4 neighbouring heads, which mostly read the same keys, and a team of 32 threads for each: first one
// for each key of a tile, then one for each quad of the result. The grid is (heads / 4, tokens / TOKENS, splits).
//
// Few tokens fill a GPU only with a workgroup for each split, and attention_join then merges their shares. With many,
// a workgroup JOINS: it takes all splits in turn. In a step of one token, it also STORES the new keys and values.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 3) const uint TOKENS = 1;
layout(constant_id = 4) const uint OWN_QUADS = 1;  // of the result, for each thread
layout(constant_id = 5) const bool JOINS = false;
layout(constant_id = 6) const bool STORES = false;
layout(push_constant) uniform Arguments {
  RANGE;
  uint head_dim, turned, heads, kv_heads, tiles, first_track, tracks, window, sloped;
  float factor, epsilon, query_scale, direction;
};
#include "heads.glsl"
#include "ranks.glsl"
#include "rounding.glsl"
#include "shares.glsl"
#include "cache.glsl"
#include "window.glsl"

READS(3, uint, cache);
READS(3, uvec2, cache2);
READS(3, uvec4, cache4);
READS(4, float, slopes);
WRITES(5, vec4, shares);  // (tokens, heads, splits, quads + 1): each quad's sum, then the top and the total
WRITES(6, float, y);

const uint MOST_QUADS = OWN_QUADS * TILE, NEW_QUADS = STORES ? MOST_QUADS : 1;
const uint LOADS = TOKENS == 1 ? 4 : 1;  // at a time: one token has too little arithmetic to hide the wait for each

shared vec4 own_queries[4][MOST_QUADS][TOKENS];  // with zeros past a head's end
shared vec4 newest[4][2][NEW_QUADS];  // the key and value being stored, which no workgroup can read from the cache yet
shared float weights[4][TILE][TOKENS];
shared uint tops[2][4][TOKENS];  // the rank of a tile's highest score. Tiles take turns, and each clears the next's
uint turn = 0;

#define TEAM (THREAD / TILE)
#define LANE (THREAD % TILE)
#define HEAD (4 * gl_WorkGroupID.x + TEAM)
#define EACH_TOKEN(n) [[unroll]] for (uint n = 0; n < TOKENS; n++)
#define EACH_LOAD(i) [[unroll]] for (uint i = 0; i < LOADS; i++)
#define EACH_OWN(i, quad) [[unroll]] for (uint i = 0, quad = LANE; i < OWN_QUADS; i++, quad += TILE)

// The tokens at hand, all of one sequence. If they are fewer than TOKENS, the last is repeated.
uint positions[TOKENS];
uint first_key, last_key;  // that any of them sees
uint track;
bool works;  // whether this team's head exists, and is in this part of the cache
Share own[TOKENS][OWN_QUADS];

vec4 cached(uint tile, uint side, uint position, uint quad) {
  if (STORES && position == last_key) return newest[TEAM][side][quad];
  uint at = tile + quad_offset(side, position, quad);
  if (FORMAT == F32) return decoded(Stored(cache4[at / 4], 1));
  if (FORMAT == F16) return decoded(Stored(cache2[at / 2].xyxy, 1));
  return decoded(Stored(uvec4(cache[at]), uintBitsToFloat(cache[tile + scale_offset(side, position)])));
}

// Of the heads that share a key, the first writes it to the cache.
void store_newest(uint token) {
  Head key = head_of(KEYS, token, token * kv_heads + HEAD / (heads / kv_heads));
  for (uint quad = LANE; quad < QUADS; quad += TILE) {
    [[loop]] for (uint side = KEYS; side <= VALUES; side++) {
      Stored stored = encoded(side, key, quad);
      newest[TEAM][side][quad] = decoded(stored);
      if (HEAD % (heads / kv_heads) == 0) store(track, side, last_key, quad, stored);
    }
  }
}

bool sees(uint n, uint key) { return works && key >= oldest_key(positions[n], window) && key <= positions[n]; }

// Adds the tile from position `start` on to `own`.
void add_tile(uint start) {
  uint tile = tile_start(track, start), key = start + LANE;
  precise float score[TOKENS];
  EACH_TOKEN(n) score[n] = 0;
  if (works && key >= first_key && key <= last_key) {
    for (uint quad = 0; quad < QUADS; quad += LOADS) {
      vec4 v[LOADS];
      EACH_LOAD(i) v[i] = cached(tile, KEYS, key, min(quad + i, QUADS - 1));
      EACH_LOAD(i) EACH_TOKEN(n) score[n] = add_products(score[n], own_queries[TEAM][quad + i][n], v[i]);
    }
    EACH_TOKEN(n) score[n] = score[n] * factor - (sloped != 0 ? slopes[HEAD] * (positions[n] - key) : 0);
  }
  EACH_TOKEN(n) atomicMax(tops[turn][TEAM][n], rank_of(sees(n, key) ? score[n] : LOWEST));
  barrier();

  float top[TOKENS];
  EACH_TOKEN(n) {
    top[n] = max(own[n][0].top, score_of(tops[turn][TEAM][n]));
    precise float below_top = score[n] - top[n];
    weights[TEAM][LANE][n] = sees(n, key) ? exp(below_top) : 0;
    EACH_OWN(i, quad) own[n][i] = merged(own[n][i], Share(top[n], 0, vec4(0)));
  }
  turn ^= 1;
  if (LANE < TOKENS) tops[turn][TEAM][LANE] = 0;
  barrier();

  uint last = min(start + TILE - 1, last_key);
  for (key = max(start, first_key); works && key <= last; key += LOADS) {
    EACH_OWN(i, quad) {
      vec4 v[LOADS];
      EACH_LOAD(j) v[j] = cached(tile, VALUES, min(key + j, last), min(quad, QUADS - 1));
      EACH_LOAD(j) EACH_TOKEN(n) {
        float weight = key + j <= last ? weights[TEAM][min(key + j, last) - start][n] : 0;
        own[n][i] = Share(top[n], added(own[n][i].total, weight), fma(vec4(weight), v[j], own[n][i].sum));
      }
    }
  }
}

// Sets `own` to a split's share.
void add_split(uint split) {
  EACH_TOKEN(n) EACH_OWN(i, quad) own[n][i] = NO_SHARE;
  for (uint start = split_start(split, first_key); start <= last_key; start += SPLITS * TILE) add_tile(start);
}

void write_results(uint token, uint count) {
  Share whole[TOKENS][OWN_QUADS];
  EACH_TOKEN(n) EACH_OWN(i, quad) whole[n][i] = NO_SHARE;
  [[loop]] for (uint split = 0; split < SPLITS; split++) {
    add_split(split);
    EACH_TOKEN(n) EACH_OWN(i, quad) whole[n][i] = merged(whole[n][i], own[n][i]);
  }
  EACH_TOKEN(n) EACH_OWN(i, quad) [[unroll]] for (uint j = 0; j < 4; j++) {
    uint at = ((token + n) * heads + HEAD) * head_dim + 4 * quad + j;
    if (works && n < count && 4 * quad + j < head_dim) y[at] = result_of(whole[n][i])[j];
  }
}

void write_shares(uint token, uint count) {
  add_split(gl_WorkGroupID.z);
  EACH_TOKEN(n) {
    if (!works || n >= count) continue;
    uint start = (((token - first + n) * heads + HEAD) * gl_NumWorkGroups.z + gl_WorkGroupID.z) * (QUADS + 1);
    EACH_OWN(i, quad) if (quad < QUADS) shares[start + quad] = own[n][i].sum;
    if (LANE == 0) shares[start + QUADS] = vec4(own[n][0].top, own[n][0].total, 0, 0);
  }
}

// For `count` tokens of one sequence.
void attend(uint token, uint count) {
  EACH_TOKEN(n) positions[n] = tokens[token + min(n, count - 1)].position;
  first_key = oldest_key(positions[0], window);
  last_key = positions[TOKENS - 1];
  if (!JOINS && split_start(gl_WorkGroupID.z, first_key) > last_key) return;
  track = track_of(token, HEAD / (heads / kv_heads));
  works = HEAD < heads && track < tracks;
  [[loop]] for (uint n = 0; works && n < TOKENS; n++) {
    uint own_token = token + min(n, count - 1);
    Head query = head_of(QUERIES, own_token, own_token * heads + HEAD);
    for (uint quad = LANE; quad < MOST_QUADS; quad += TILE) own_queries[TEAM][quad][n] = quad_of(query, quad);
  }
  if (STORES && works && last_key / TILE % SPLITS == gl_WorkGroupID.z) store_newest(token);
  barrier();
  if (JOINS) write_results(token, count);
  else write_shares(token, count);
}

void main() {
  if (LANE < TOKENS) tops[turn][TEAM][LANE] = 0;
  uint token = first + gl_WorkGroupID.y * TOKENS, end = min(token + TOKENS, first + LIVE_ROWS);
  while (token < end) {
    uint count = 1;
    while (token + count < end && tokens[token + count].slot == tokens[token].slot) count++;
    attend(token, count);
    token += count;
  }
}
