// Each workgroup adds up `span` values, or their squares.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
#include "reduce.glsl"

layout(constant_id = 1) const bool SQUARED = false;
layout(push_constant) uniform Arguments { RANGE; uint count, span, first_sum; };

READS(1, float, x);
WRITES(2, float, sums);

void main() {
  uint start = FLAT_GROUP * span;
  if (start >= count) return;
  float sum = 0;
  for (uint at = start + THREAD; at < min(start + span, count); at += 128) sum += SQUARED ? x[at] * x[at] : x[at];
  sum = group_sum(sum);
  if (THREAD == 0) sums[first_sum + FLAT_GROUP] = sum;
}
