// The sum of the latents' magnitudes in each group of each row. A workgroup has one such cell.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 32) in;
#include "reduce.glsl"

layout(push_constant) uniform Arguments { RANGE; uint rows, cols, group, first_row; };

#include "latents.glsl"
WRITES(2, float, sums);  // (all rows, groups)

void main() {
  uint groups = ceiling(cols, group), row = FLAT_GROUP / groups, start = FLAT_GROUP % groups * group;
  if (row >= rows) return;
  float sum = 0;
  for (uint k = start + THREAD; k < min(start + group, cols); k += 32) sum += abs(latent_at(row * cols + k));
  sum = group_sum(sum);
  if (THREAD == 0) sums[first_row * groups + FLAT_GROUP] = sum;
}
