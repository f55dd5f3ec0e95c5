// Attention's gradient by the queries, keys and values, in three passes with a workgroup per token and head:
//   SUMS     for a query: the log of its softmax's sum, and the mean of dy . v under its weights
//   QUERIES  for a query, over the keys before it
//   KEYS     for a key and its value, over the queries after it, of every head that shares it
// Query-key pairs come 32 at a time. A thread first takes one pair, then some columns of the result.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 32) in;
#include "reduce.glsl"
#include "window.glsl"

const uint SUMS = 0, QUERIES = 1, KEYS = 2;
layout(constant_id = 1) const bool ALIGNED = true;
layout(constant_id = 2) const uint PASS = SUMS;
layout(constant_id = 3) const uint OWN_QUADS = 1;
layout(constant_id = 4) const bool SLOPED = false;
layout(push_constant) uniform Arguments { RANGE; uint head_dim, heads, kv_heads, window; float factor; };

READS_QUADS(1, queries)
READS_QUADS(2, keys)
READS_QUADS(3, values)
READS_QUADS(4, dy)
READS(5, float, slopes);
WRITES(6, vec2, sums);  // (tokens, heads)
WRITES(7, float, y);    // (tokens, heads + 2 kv_heads, head_dim)

shared vec2 pairs[32];  // the gradient by the score, and the weight

#define EACH_OWN(i, k) [[unroll]] for (uint i = 0, k = 4 * THREAD; i < OWN_QUADS; i++, k += 128)

uint shared_head(uint token, uint head) { return token * kv_heads + head / (heads / kv_heads); }

// The first token whose key a query sees.
uint oldest_token(uint query) { return query - tokens[query].position + oldest_key(tokens[query].position, window); }

// A pair's score, and dy . v.
vec2 dots_of(uint query, uint head, uint key) {
  uint q_head = query * heads + head, kv_head = shared_head(key, head);
  vec2 dots = vec2(0);
  for (uint k = 0; k < head_dim; k += 4) {
    dots.x = add_products(dots.x, queries_quad(q_head, k, head_dim), keys_quad(kv_head, k, head_dim));
    dots.y = add_products(dots.y, dy_quad(q_head, k, head_dim), values_quad(kv_head, k, head_dim));
  }
  return vec2(dots.x * factor - (SLOPED ? slopes[head] * (query - key) : 0), dots.y);
}

void share_pair(bool exists, uint query, uint head, uint key) {
  barrier();  // the last ones have been read
  if (exists) {
    vec2 dots = dots_of(query, head, key), own = sums[query * heads + head];
    pairs[THREAD] = exp(dots.x - own.x) * vec2((dots.y - own.y) * factor, 1);
  }
  barrier();
}

void store(uint token, uint head, uint k, vec4 quad) {
  [[unroll]] for (uint i = 0; i < 4; i++)
    if (k + i < head_dim) y[(token * (heads + 2 * kv_heads) + head) * head_dim + k + i] = quad[i];
}

void find_sums(uint token, uint head) {
  float top = LOWEST;
  vec2 totals = vec2(0);
  for (uint key = oldest_token(token) + THREAD; key <= token; key += 32) {
    vec2 dots = dots_of(token, head, key);
    float higher = max(top, dots.x);
    totals = totals * exp(max(top - higher, -200.0)) + exp(dots.x - higher) * vec2(1, dots.y);
    top = higher;
  }
  float highest = group_max(top);
  totals *= exp(max(top - highest, -200.0));
  totals = vec2(group_sum(totals.x), group_sum(totals.y));
  if (THREAD == 0) sums[token * heads + head] = vec2(highest + log(totals.x), totals.y / totals.x);
}

void by_query(uint token, uint head) {
  vec4 totals[OWN_QUADS];
  EACH_OWN(i, k) totals[i] = vec4(0);
  for (uint start = oldest_token(token); start <= token; start += 32) {
    uint count = min(32, token + 1 - start);
    share_pair(THREAD < count, token, head, start + THREAD);
    for (uint j = 0; j < count; j++)
      EACH_OWN(i, k) totals[i] += pairs[j].x * keys_quad(shared_head(start + j, head), k, head_dim);
  }
  EACH_OWN(i, k) store(token, head, k, totals[i]);
}

void by_key(uint token, uint kv_head) {
  // Sequences lie whole, one after another, so the last query that sees this key can be bisected.
  uint last = token, beyond = min(LIVE_ROWS, token + window), sharing = heads / kv_heads;
  while (last + 1 < beyond) {
    uint middle = (last + beyond) / 2;
    if (tokens[middle].position - tokens[token].position == middle - token) last = middle;
    else beyond = middle;
  }
  vec4 of_key[OWN_QUADS], of_value[OWN_QUADS];
  EACH_OWN(i, k) of_key[i] = vec4(0), of_value[i] = vec4(0);
  for (uint head = kv_head * sharing; head < (kv_head + 1) * sharing; head++) {
    for (uint start = token; start <= last; start += 32) {
      uint count = min(32, last + 1 - start);
      share_pair(THREAD < count, start + THREAD, head, token);
      for (uint j = 0; j < count; j++) EACH_OWN(i, k) {
        of_key[i] += pairs[j].x * queries_quad((start + j) * heads + head, k, head_dim);
        of_value[i] += pairs[j].y * dy_quad((start + j) * heads + head, k, head_dim);
      }
    }
  }
  EACH_OWN(i, k) store(token, heads + kv_head, k, of_key[i]), store(token, heads + kv_heads + kv_head, k, of_value[i]);
}

void main() {
  if (gl_WorkGroupID.y >= LIVE_ROWS) return;
  if (PASS == SUMS) find_sums(gl_WorkGroupID.y, gl_WorkGroupID.x);
  if (PASS == QUERIES) by_query(gl_WorkGroupID.y, gl_WorkGroupID.x);
  if (PASS == KEYS) by_key(gl_WorkGroupID.y, gl_WorkGroupID.x);
}
