// The gated delta rule. The columns of a head's matrix S do not depend on each other, so a workgroup takes 16 of them
// through all of one sequence's tokens. Each column has 8 lanes, which hold its quads in registers all that time.
// The grid is (value_dim / 16, value heads, sequences).
//
// A token's result is the new S^T q, which is the decayed old S^T q plus the change times k . q. So all its sums can be
// taken before S changes, and lanes meet once for each token.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 1) const bool ALIGNED = true;
layout(constant_id = 2) const uint OWN_QUADS = 4;  // of a column, for each lane
layout(push_constant) uniform Arguments {
  RANGE;
  uint key_heads, value_heads, key_dim, value_dim, first_slot, slots;
  float factor;  // on the result
};
#include "delta.glsl"
#include "sequences.glsl"

READS_QUADS(2, x)  // a row is the queries, the keys and the values
READS(3, float, decay);
READS(4, float, beta);
READS(5, float, log_rate);
WRITES(6, vec4, state);  // (slots, value heads, key_dim / 4, value_dim), so that neighbouring threads read neighbours
WRITES(7, float, y);

const uint COLUMNS = 16, LANES = 8;

#define LANE (THREAD / COLUMNS)
#define COLUMN (gl_WorkGroupID.x * COLUMNS + THREAD % COLUMNS)
#define HEAD gl_WorkGroupID.y
#define EACH_OWN(i, quad) [[unroll]] for (uint i = 0, quad = LANE; i < OWN_QUADS; i++, quad += LANES)

// Each thread's share of the sums. Tokens take turns on two sets, so that each needs one barrier.
shared vec2 with_state[2][LANES * COLUMNS];  // S^T k and S^T q
shared vec3 with_each_other[2][LANES];       // k . k, q . q and k . q, which all columns have in common

// What this thread needs of the next token, which loads while the present one is worked on.
struct Scalars {
  uint token;
  float v, decay, beta;
} ahead;
vec4 ahead_q[OWN_QUADS], ahead_k[OWN_QUADS];

void load(uint entry) {
  uint token = ordered[entry].token, keys = key_heads * key_dim, row = token * (2 * keys + value_heads * value_dim);
  uint q = row + HEAD / (value_heads / key_heads) * key_dim, k = q + keys;
  EACH_OWN(i, quad) {
    ahead_q[i] = x_quad(0, q + 4 * quad, q + key_dim);
    ahead_k[i] = x_quad(0, k + 4 * quad, k + key_dim);
  }
  float v = x[row + 2 * keys + HEAD * value_dim + min(COLUMN, value_dim - 1)];
  ahead = Scalars(token, v, decay[token * value_heads + HEAD], beta[token * value_heads + HEAD]);
}

void main() {
  uint start = ordered[gl_WorkGroupID.z].start, end = ordered[gl_WorkGroupID.z + 1].start;
  if (start == end || slot_of(ordered[start].token) >= slots) return;
  load(start);
  uint quads = ceiling(key_dim, 4), stored = (slot_of(ahead.token) * value_heads + HEAD) * quads * value_dim + COLUMN;
  bool exists = COLUMN < value_dim, continues = tokens[ahead.token].position != 0;
  precise vec4 matrix[OWN_QUADS];
  EACH_OWN(i, quad) {
    matrix[i] = vec4(0);
    if (exists && continues && quad < quads) matrix[i] = state[stored + quad * value_dim];
  }
  float rate = exp(log_rate[HEAD]);

  for (uint entry = start; entry < end; entry++) {
    Scalars now = ahead;
    vec4 q[OWN_QUADS], k[OWN_QUADS];
    EACH_OWN(i, quad) q[i] = ahead_q[i], k[i] = ahead_k[i];
    load(min(entry + 1, end - 1));
    precise vec2 held = vec2(0);
    precise vec3 dots = vec3(0);
    EACH_OWN(i, quad) {
      held.x = add_products(held.x, matrix[i], k[i]);
      held.y = add_products(held.y, matrix[i], q[i]);
      dots.x = add_products(dots.x, k[i], k[i]);
      dots.y = add_products(dots.y, q[i], q[i]);
      dots.z = add_products(dots.z, k[i], q[i]);
    }
    uint turn = entry % 2;
    with_state[turn][THREAD] = held;
    if (THREAD % COLUMNS == 0) with_each_other[turn][LANE] = dots;
    barrier();
    held = vec2(0), dots = vec3(0);
    [[unroll]] for (uint lane = 0; lane < LANES; lane++) {
      held += with_state[turn][lane * COLUMNS + THREAD % COLUMNS];
      dots += with_each_other[turn][lane];
    }

    precise vec2 to_unit = inversesqrt(dots.xy + EPSILON);  // the factors that give k and q a length of 1
    precise float keep = exp(max(-rate * softplus(now.decay), -200.0));
    precise float share = sigmoid(now.beta);
    precise float change = share * (now.v - keep * held.x * to_unit.x) * to_unit.x;  // S gains this times the raw k
    EACH_OWN(i, quad) matrix[i] = keep * matrix[i] + change * k[i];
    precise float result = (keep * held.y + change * dots.z) * to_unit.y * factor;
    if (exists && LANE == 0) y[(now.token * value_heads + HEAD) * value_dim + COLUMN] = result;
  }
  EACH_OWN(i, quad) if (exists && quad < quads) state[stored + quad * value_dim] = matrix[i];
}
