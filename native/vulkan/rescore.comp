// y = scores, with those that reach the threshold replaced by the exact product of x and the weight's row.
// Frequent tokens have neighbouring ids, so a workgroup's 128 rows are spread over the whole part.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 1) const bool ALIGNED = true;
layout(push_constant) uniform Arguments { RANGE; uint rows, cols, group, first_row, all_rows; };
#include "matrix.glsl"
#include "ranks.glsl"
#include "reduce.glsl"

READS_QUADS(3, x)
READS(4, float, scores);
READS(5, uint, thresholds);
WRITES(6, float, y);

shared uint chosen[128], count;

void main() {
  uint token = gl_WorkGroupID.y, start = token * all_rows + first_row;
  if (token >= LIVE_ROWS) return;
  if (THREAD == 0) count = 0;
  barrier();
  uint own = THREAD * gl_NumWorkGroups.x + gl_WorkGroupID.x;
  if (own < rows) {
    if (rank_of(scores[start + own]) >= thresholds[token]) chosen[atomicAdd(count, 1)] = own;
    else y[start + own] = scores[start + own];
  }
  barrier();
  for (uint i = 0; i < count; i++) {
    float sum = 0;
    for (uint k = 4 * THREAD; k < cols; k += 4 * 128)
      sum = add_products(sum, weight_quad(chosen[i], k, scale_at(chosen[i], k)), x_quad(token, k, cols));
    sum = group_sum(sum);
    if (THREAD == 0) y[start + chosen[i]] = sum;
  }
}
