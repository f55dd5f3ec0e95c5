// What queries and keys go through before attention: a norm of each head, a factor, and RoPE. Each is optional.
// Whichever shader does it gets the same bits. It needs the arguments `epsilon`, `query_scale` and `direction`.

layout(constant_id = 10) const uint HEAD_DIM = 128;
layout(constant_id = 11) const bool NORMED = false;
layout(constant_id = 12) const uint TURNED = 0;  // the columns of a head that RoPE turns, and the width of its table
const uint QUADS = (HEAD_DIM + 3) / 4;
const bool ALIGNED = HEAD_DIM % 4 == 0;
const uint KEYS = 0, VALUES = 1, QUERIES = 2;  // sides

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
  for (uint k = 0; NORMED && k < HEAD_DIM; k += 4) {
    vec4 v = side == QUERIES ? queries_quad(row, k, HEAD_DIM) : keys_quad(row, k, HEAD_DIM);
    squares = add_products(squares, v, v);
  }
  precise float factor = inversesqrt(squares / HEAD_DIM + epsilon);
  return Head(side, token, row, factor);
}

float before_rope(Head head, uint k) {
  precise float v = head.side == QUERIES ? queries[head.row * HEAD_DIM + k] : keys[head.row * HEAD_DIM + k];
  if (NORMED) v = v * head.factor * (head.side == QUERIES ? query_gain[k] : key_gain[k]);
  if (head.side == QUERIES) v *= query_scale;
  return v;
}

float element_of(Head head, uint k) {
  if (k >= TURNED) return before_rope(head, k);
  uint pairs = TURNED / 2, cosine = head.token * TURNED + (k < pairs ? k : k - pairs);
  float partner = before_rope(head, k < pairs ? k + pairs : k - pairs);
  precise float sine = table[cosine + pairs] * (k < pairs ? -direction : direction);
  precise float result = before_rope(head, k) * table[cosine] + partner * sine;
  return result;
}

// With zeros past the head's end.
vec4 quad_of(Head head, uint quad) {
  vec4 v = vec4(0);
  [[unroll]] for (uint i = 0; i < 4; i++)
    if (ALIGNED || 4 * quad + i < HEAD_DIM) v[i] = element_of(head, 4 * quad + i);
  return v;
}
