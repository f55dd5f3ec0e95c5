// The ops in which a thread makes one element of y from a few of x, `other` and dy.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "activation.glsl"
#include "rounding.glsl"

const uint SHIFT = 0, SELECT = 1, UNSELECT = 2, ADD = 3, SCALE = 4, TO_F16 = 5, ACTIVATE = 6, SLOPE = 7, ROTATE = 8;
const uint MULTIPLY = 9, CLIP = 10, WEIGHTED_SUM = 11;
layout(local_size_x = 128) in;
layout(constant_id = 1) const uint OP = ADD;
layout(constant_id = 2) const bool GATED = false;
layout(push_constant) uniform Arguments {
  RANGE;
  uint width;
  uint other_width;  // SHIFT: of x; ROTATE: of the RoPE table, so the columns that a head turns
  uint chosen;       // WEIGHTED_SUM: the results in a row of x
  uint head_dim;     // ROTATE
  int start;         // SHIFT: the column of x that becomes column 0; outside x there are zeros
  float factor;      // SCALE; ROTATE: on the sines
  float low, high;   // CLIP
};

READS(1, float, x);
READS(2, float, other);
READS(3, float, dy);
WRITES(4, float, y);

float rotated(uint row, uint k) {
  uint at = row * width + k, column = k % head_dim, pairs = other_width / 2;
  if (column >= other_width) return x[at];
  uint cosine = row * other_width + column % pairs;
  float partner = column < pairs ? -x[at + pairs] : x[at - pairs];
  return x[at] * other[cosine] + partner * other[cosine + pairs] * factor;
}

float weighted_sum(uint row, uint k) {
  precise float sum = 0;
  for (uint i = 0; i < chosen; i++)
    sum = fma(x[(row * chosen + i) * width + k], other[(2 * row + 1) * chosen + i], sum);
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
  if (OP == ROTATE) result = rotated(row, k);
  if (OP == MULTIPLY) result = x[at] * other[at];
  if (OP == CLIP) result = x[at] < low ? low : x[at] > high ? high : x[at];  // unlike clamp, this keeps a NaN
  if (OP == WEIGHTED_SUM) result = weighted_sum(row, k);
  if (GATED) result *= other[at];
  y[at] = result;
}
