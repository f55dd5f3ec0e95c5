// The scales of ternary latents as a file stores them, from the sums of their cells. With SHARED, all rows have the
// same scales, and a workgroup makes one; otherwise a thread does.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
#include "reduce.glsl"
#include "rounding.glsl"

layout(constant_id = 1) const bool SHARED = false;
layout(push_constant) uniform Arguments { RANGE; uint rows, cols, group, format, divide; };

READS(1, float, sums);
WRITES(2, float, stored);

void main() {
  uint groups = ceiling(cols, group), cell = SHARED ? FLAT_GROUP : FLAT_GROUP * 128 + THREAD;
  if (cell >= (SHARED ? groups : rows * groups)) return;
  float sum = SHARED ? 0 : sums[cell];
  if (SHARED) {
    for (uint row = THREAD; row < rows; row += 128) sum += sums[row * groups + cell];
    sum = group_sum(sum) / rows;
    if (THREAD != 0) return;
  }
  float mean = sum / min(group, cols - cell % groups * group), scale = divide != 0 ? 1 / max(mean, 1e-5) : mean;
  stored[cell] = format == F16 ? to_f16(scale) : format == BF16 ? to_bf16(scale) : scale;
}
