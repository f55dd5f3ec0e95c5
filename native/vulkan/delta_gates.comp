// The first pass of the delta rule's gradient: for each token and value head, its Gates, and q and k as the rule uses
// them. A thread has one value head, and the grid is (value heads / 64, tokens).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "delta.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Arguments { RANGE; uint key_heads, value_heads, key_dim, value_dim; float factor; };

READS(1, float, x);
READS(2, float, decay);
READS(3, float, beta);
READS(4, float, log_rate);
WRITES(5, Gates, gates);
WRITES(6, float, q);  // (tokens, value heads, key_dim): at unit length, times `factor`
WRITES(7, float, k);

void main() {
  uint token = gl_WorkGroupID.y, head = gl_GlobalInvocationID.x, own = token * value_heads + head;
  if (token >= LIVE_ROWS || head >= value_heads) return;
  uint keys = key_heads * key_dim;
  uint raw = token * (2 * keys + value_heads * value_dim) + head / (value_heads / key_heads) * key_dim;
  vec2 squares = vec2(0);
  for (uint i = 0; i < key_dim; i++) squares += vec2(x[raw + i] * x[raw + i], x[raw + keys + i] * x[raw + keys + i]);
  vec2 to_unit = inversesqrt(squares + EPSILON);
  for (uint i = 0; i < key_dim; i++) {
    q[own * key_dim + i] = x[raw + i] * to_unit.x * factor;
    k[own * key_dim + i] = x[raw + keys + i] * to_unit.y;
  }
  float log_keep = -exp(log_rate[head]) * softplus(decay[own]);
  gates[own] = Gates(exp(max(log_keep, -200.0)), log_keep, sigmoid(beta[own]), to_unit.x, to_unit.y);
}
