// A norm's input gradient. A row is `heads` runs of `width` that share the gain. With BY_GAIN, the row's share of the
// gradient by the gain follows in `width` more columns.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x_id = 0) in;
#include "reduce.glsl"

layout(constant_id = 1) const bool CENTRED = false;
layout(constant_id = 2) const bool BY_GAIN = false;
layout(push_constant) uniform Arguments { RANGE; uint width, heads; float epsilon; };

READS(1, float, x);
READS(2, float, dy);
READS(3, float, gain);
WRITES(4, float, y);

#define EACH(k) for (uint k = THREAD; k < width; k += gl_WorkGroupSize.x)

void main() {
  uint row = gl_WorkGroupID.y, result = row * (heads + uint(BY_GAIN)) * width;
  if (row >= LIVE_ROWS) return;
  for (uint head = 0; head < heads; head++) {
    uint start = (row * heads + head) * width;
    vec2 means = vec2(0), sums = vec2(0);  // of x and of g, the gradient by the normed value; of x x and of g x
    if (CENTRED) {
      EACH(k) means += vec2(x[start + k], dy[start + k] * gain[k]);
      means = vec2(group_sum(means.x), group_sum(means.y)) / width;
    }
    EACH(k) sums += (vec2(x[start + k], dy[start + k] * gain[k]) - means) * (x[start + k] - means.x);
    float factor = inversesqrt(group_sum(sums.x) / width + epsilon), overlap = group_sum(sums.y) / width * factor;
    EACH(k) {
      float unit = (x[start + k] - means.x) * factor;
      y[result + head * width + k] = (dy[start + k] * gain[k] - means.y - unit * overlap) * factor;
      uint at = result + heads * width + k;
      if (BY_GAIN) y[at] = (head == 0 ? 0 : y[at]) + dy[start + k] * unit;
    }
  }
}
