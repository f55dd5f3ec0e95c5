// What queries and keys go through before attention: a norm of each head, a factor, and RoPE. Each is optional.
// Whichever shader does it gets the same bits. It needs the arguments `head_dim`, `epsilon` (of the norm),
// `query_scale`, `turned` (RoPE's columns, and the width of its table) and `direction` (1, or -1 to turn back).

layout(constant_id = 1) const bool ALIGNED = true;
layout(constant_id = 11) const bool NORMED = false;
const uint KEYS = 0, VALUES = 1, QUERIES = 2;  // sides

#define QUADS ceiling(head_dim, 4)

READS_QUADS(10, queries)
READS_QUADS(11, keys)
READS(12, float, query_gain);
READS(13, float, key_gain);
READS(14, float, table);

// One head of one token.
struct Head {
  uint side, token;
  uint row;      // token * heads + head
  float factor;  // of its norm
};

// Each thread sums the squares for itself, which takes less time than a barrier.
Head head_of(uint side, uint token, uint row) {
  precise float squares = 0;
  for (uint k = 0; NORMED && k < head_dim; k += 4) {
    vec4 v = side == QUERIES ? queries_quad(row, k, head_dim) : keys_quad(row, k, head_dim);
    squares = add_products(squares, v, v);
  }
  precise float factor = inversesqrt(squares / head_dim + epsilon);
  return Head(side, token, row, factor);
}

float before_rope(Head head, uint k) {
  precise float v = head.side == QUERIES ? queries[head.row * head_dim + k] : keys[head.row * head_dim + k];
  if (NORMED) v = v * head.factor * (head.side == QUERIES ? query_gain[k] : key_gain[k]);
  if (head.side == QUERIES) v *= query_scale;
  return v;
}

float element_of(Head head, uint k) {
  float own = before_rope(head, k);
  if (k >= turned) return own;
  uint pairs = turned / 2, cosine = head.token * turned + (k < pairs ? k : k - pairs);
  float partner = before_rope(head, k < pairs ? k + pairs : k - pairs);
  precise float sine = table[cosine + pairs] * (k < pairs ? -direction : direction);
  precise float result = own * table[cosine] + partner * sine;
  return result;
}

// With zeros past the head's end.
vec4 quad_of(Head head, uint quad) {
  vec4 v = vec4(0);
  for (uint k = 4 * quad; k < min(4 * quad + 4, head_dim); k++) v[k % 4] = element_of(head, k);
  return v;
}
