// The activation functions of imported networks: y = f(x) or, with SLOPE, dy f'(x).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

const uint RELU = 0, ELU = 1, TANH = 2, SIGMOID = 3, GELU_ERF = 4;
layout(local_size_x = 128) in;
layout(constant_id = 1) const uint FUNCTION = RELU;
layout(constant_id = 2) const bool SLOPE = false;
layout(push_constant) uniform Arguments { RANGE; uint width; float alpha; };

READS(1, float, x);
READS(2, float, dy);
WRITES(3, float, y);

// exp(v) - 1 for v <= 0, without losing the digits of a small v.
float expm1(float v) {
  return v < -0.2 ? exp(v) - 1 : v * (1 + v / 2 * (1 + v / 3 * (1 + v / 4 * (1 + v / 5 * (1 + v / 6)))));
}

// The normal distribution's share above v >= 0, by Abramowitz and Stegun's formula 7.1.26.
float upper_tail(float v) {
  float t = 1 / (1 + 0.3275911 * 0.70710678 * v);
  float series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  return series * exp(-v * v / 2) / 2;
}

// f(v) and f'(v).
vec2 f(float v) {
  if (FUNCTION == RELU) return v > 0 ? vec2(v, 1) : alpha * vec2(v, 1);
  if (FUNCTION == ELU) return v > 0 ? vec2(v, 1) : alpha * vec2(expm1(v), exp(v));
  if (FUNCTION == GELU_ERF) {
    float share = v > 0 ? 1 - upper_tail(v) : upper_tail(-v);
    return vec2(v * share, share + v * 0.39894228 * exp(-v * v / 2));
  }
  float power = -abs(v) * (FUNCTION == TANH ? 2 : 1), small = exp(power), share = 1 / (1 + small);
  if (FUNCTION == TANH) return vec2(-sign(v) * expm1(power) * share, 4 * small * share * share);
  return vec2(v > 0 ? share : small * share, small * share * share);
}

void main() {
  uint k = gl_GlobalInvocationID.x, at = gl_WorkGroupID.y * width + k;
  if (gl_WorkGroupID.y < LIVE_ROWS && k < width) y[at] = SLOPE ? f(x[at]).y * dy[at] : f(x[at]).x;
}
