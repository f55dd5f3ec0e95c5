// Makes a DeltaRuleGradient's result from those of the scans. The grid is (heads / 64, tokens).
//   KEYS    for a key head, the gradients of the raw q and k
//   VALUES  for a value head, those of v and beta, and the token's term for the next pass
//   DECAYS  for a value head of a whole sequence, those of decay and log_rate
// The gradient of a token's log_keep is the sum of q . dq - v . dv over it and all later tokens.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "delta.glsl"

const uint KEYS = 0, VALUES = 1, DECAYS = 2;
layout(local_size_x = 64) in;
layout(constant_id = 1) const uint PASS = KEYS;
layout(push_constant) uniform Arguments { RANGE; uint key_heads, value_heads, key_dim, value_dim; float factor; };

READS(1, float, x);
READS(2, Gates, gates);
READS(3, float, q);
READS(4, float, k);
READS(5, float, dq);
READS(6, float, dk_of_s);
READS(7, float, dk_of_g);
READS(8, float, errors);
READS(9, float, d_changes);
READS(10, float, decay);
READS(11, float, log_rate);
WRITES(12, float, y);

#define HEAD gl_GlobalInvocationID.x
#define ALL_KEYS (key_heads * key_dim)
#define WIDTH (2 * ALL_KEYS + value_heads * value_dim)

uint row_start(uint token) { return token * (WIDTH + 3 * value_heads); }

// Where y has the gradient of decay (0), beta (1) or log_rate (2).
uint scalar_at(uint token, uint which) { return row_start(token) + WIDTH + which * value_heads + HEAD; }

void of_keys(uint token) {
  uint sharing = value_heads / key_heads, row = token * value_heads + HEAD * sharing;
  uint own = row_start(token) + HEAD * key_dim;
  vec2 along = vec2(0);  // the gradients' shares along q and k, which leave the unit vectors as they are
  for (uint i = 0; i < key_dim; i++) {
    vec2 sums = vec2(0);
    for (uint at = row * key_dim + i; at < (row + sharing) * key_dim; at += key_dim)
      sums += vec2(dq[at] * factor, dk_of_s[at] + dk_of_g[at]);
    along += sums * vec2(q[row * key_dim + i] / factor, k[row * key_dim + i]);
    y[own + i] = sums.x;
    y[own + ALL_KEYS + i] = sums.y;
  }
  for (uint i = 0; i < key_dim; i++) {
    y[own + i] = (y[own + i] - along.x * q[row * key_dim + i] / factor) * gates[row].q_to_unit;
    y[own + ALL_KEYS + i] = (y[own + ALL_KEYS + i] - along.y * k[row * key_dim + i]) * gates[row].k_to_unit;
  }
}

void of_values(uint token) {
  uint row = token * value_heads + HEAD, column = 2 * ALL_KEYS + HEAD * value_dim;
  float share = gates[row].share, d_share = 0, term = 0;
  for (uint i = 0; i < key_dim; i++) term += q[row * key_dim + i] * dq[row * key_dim + i];
  for (uint i = 0; i < value_dim; i++) {
    float d_change = d_changes[row * value_dim + i];
    d_share += d_change * errors[row * value_dim + i];
    term -= share * d_change * x[token * WIDTH + column + i];
    y[row_start(token) + column + i] = share * d_change;
  }
  y[scalar_at(token, 0)] = term;
  y[scalar_at(token, 1)] = d_share * share * (1 - share);
}

void of_decays(uint start) {
  float d_log_keep = 0;
  for (uint token = sequence_end(start, LIVE_ROWS); token-- > start;) {
    uint row = token * value_heads + HEAD;
    d_log_keep = token == start ? 0 : d_log_keep + y[scalar_at(token, 0)];  // before the first token, S is zero
    y[scalar_at(token, 0)] = -d_log_keep * exp(log_rate[HEAD]) * sigmoid(decay[row]);
    y[scalar_at(token, 2)] = d_log_keep * gates[row].log_keep;
  }
}

void main() {
  uint token = gl_WorkGroupID.y;
  if (token >= LIVE_ROWS || HEAD >= (PASS == KEYS ? key_heads : value_heads)) return;
  if (PASS == KEYS) of_keys(token);
  if (PASS == VALUES) of_values(token);
  if (PASS == DECAYS && tokens[token].position == 0) of_decays(token);
}
