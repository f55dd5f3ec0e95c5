// The ops in which a thread makes one element of y from a few of x, `other` and dy.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "activation.glsl"
#include "rounding.glsl"

const uint SHIFT = 0, SELECT = 1, UNSELECT = 2, ADD = 3, SCALE = 4, TO_F16 = 5, ACTIVATE = 6, SLOPE = 7, MULTIPLY = 8;
const uint CLIP = 9, CLIP_SLOPE = 10, WEIGHTED_SUM = 11, SUM = 12, CONV_TRANSPOSED = 13;
layout(local_size_x = 128) in;
layout(constant_id = 1) const uint OP = ADD;
layout(constant_id = 2) const bool GATED = false;
layout(push_constant) uniform Arguments {
  RANGE;
  uint width;
  uint other_width;  // SHIFT: of x
  uint terms;        // WEIGHTED_SUM and SUM: the results in a row of x; CONV_TRANSPOSED: the taps
  int start;         // SHIFT: the column of x that becomes column 0; outside x there are zeros
  float factor;      // SCALE
  float low, high;   // CLIP and CLIP_SLOPE
};

READS(1, float, x);
READS(2, float, other);
READS(3, float, dy);
WRITES(4, float, y);

float weighted_sum(uint row, uint k) {
  precise float sum = 0;
  for (uint i = 0; i < terms; i++)
    sum = fma(x[(row * terms + i) * width + k], OP == SUM ? 1 : other[(2 * row + 1) * terms + i], sum);
  return sum;
}

// The gradient of a CausalConv's input, where x is that of its result, and `other` its weight.
float conv_transposed(uint row, uint k) {
  float sum = 0;
  for (uint back = 0; back < min(terms, LIVE_ROWS - row) && tokens[row + back].position >= back; back++)
    sum += other[(terms - 1 - back) * width + k] * x[(row + back) * width + k];
  return sum;
}

void main() {
  uint k = gl_GlobalInvocationID.x, row = gl_WorkGroupID.y, at = row * width + k;
  if (row >= LIVE_ROWS || k >= width) return;
  precise float result;
  if (OP == SHIFT) result = k + start < other_width ? x[row * other_width + k + start] : 0;
  if (OP == SELECT) result = x[tokens[first + row].selection * width + k];
  if (OP == UNSELECT) result = x[at], at = tokens[first + row].selection * width + k;
  if (OP == ADD) result = x[at] + other[at];
  if (OP == SCALE) result = x[at] * factor;
  if (OP == TO_F16) result = to_f16(x[at]);
  if (OP == ACTIVATE) result = activated(x[at]);
  if (OP == SLOPE) result = activation_slope(x[at]) * dy[at];
  if (OP == MULTIPLY) result = x[at] * other[at];
  if (OP == CLIP) result = x[at] < low ? low : x[at] > high ? high : x[at];  // unlike clamp, this keeps a NaN
  if (OP == CLIP_SLOPE) result = x[at] >= low && x[at] <= high ? dy[at] : 0;
  if (OP == WEIGHTED_SUM || OP == SUM) result = weighted_sum(row, k);
  if (OP == CONV_TRANSPOSED) result = conv_transposed(row, k);
  if (GATED) result *= other[at];
  y[at] = result;
}
