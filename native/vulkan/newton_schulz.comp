// The steps of Muon's iteration that are not products.
//   NORMALISE   y = x / |x|, given the sum of its squares in `other`
//   POLYNOMIAL  y = 3.4445 I - 4.775 x + 2.0315 other, for a Gram matrix x and its square
//   CLEAR       y = 0
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

const uint NORMALISE = 0, POLYNOMIAL = 1, CLEAR = 2;
layout(local_size_x = 128) in;
layout(constant_id = 1) const uint OP = NORMALISE;
layout(push_constant) uniform Arguments { RANGE; uint rows, cols; };

READS(1, float, x);
READS(2, float, other);
WRITES(3, float, y);

void main() {
  uint at = FLAT_GROUP * 128 + THREAD;
  if (at >= rows * cols) return;
  if (OP == NORMALISE) y[at] = x[at] / max(sqrt(other[0]), 1e-7);
  if (OP == POLYNOMIAL) y[at] = (at / cols == at % cols ? 3.4445 : 0) - 4.775 * x[at] + 2.0315 * other[at];
  if (OP == CLEAR) y[at] = 0;
}
