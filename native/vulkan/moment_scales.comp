// adamwquant stores each row of a moment as f16 under a scale that bounds it from above. This advances the scales.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 64) in;
#include "reduce.glsl"

layout(push_constant) uniform Arguments { RANGE; uint rows, cols, first_row; float beta1, beta2, share1, share2; };

READS(1, float, gradient);
READS(2, float, schedule);
WRITES(3, float, first_scales);
WRITES(4, float, second_scales);
WRITES(5, vec4, scales);  // for each row: both as they were, then both as they are

void main() {
  uint row = FLAT_GROUP, at = first_row + row;
  if (row >= rows) return;
  float peak = 0;
  for (uint k = THREAD; k < cols; k += 64) peak = max(peak, abs(gradient[row * cols + k] * schedule[1]));
  peak = group_max(peak);
  if (THREAD != 0) return;
  vec2 before = vec2(first_scales[at], second_scales[at]);
  vec2 after = max(vec2(beta1, beta2) * before + 1.02 * vec2(share1 * peak, share2 * peak * peak), 1e-24);
  first_scales[at] = after.x, second_scales[at] = after.y;
  scales[row] = vec4(before, after);
}
