// The rank of each row's keep-th best score, found a byte at a time from histograms.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "ranks.glsl"

layout(local_size_x_id = 0) in;
layout(push_constant) uniform Arguments { RANGE; uint width, keep; };

READS(1, float, scores);
WRITES(2, uint, thresholds);

shared uint bins[256], found, left;

void main() {
  uint row = gl_WorkGroupID.y, prefix = 0, mask = 0, wanted = min(keep, width);
  if (row >= LIVE_ROWS) return;
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (uint bin = THREAD; bin < 256; bin += gl_WorkGroupSize.x) bins[bin] = 0;
    barrier();
    for (uint k = THREAD; k < width; k += gl_WorkGroupSize.x) {
      uint rank = rank_of(scores[row * width + k]);
      if ((rank & mask) == prefix) atomicAdd(bins[rank >> shift & 255], 1);
    }
    barrier();
    for (uint bin = THREAD; bin < 256; bin += gl_WorkGroupSize.x) {
      uint above = 0;
      for (uint higher = bin + 1; higher < 256; higher++) above += bins[higher];
      if (above < wanted && above + bins[bin] >= wanted) found = bin, left = wanted - above;
    }
    barrier();
    prefix |= found << shift, mask |= 255u << shift, wanted = left;
  }
  if (THREAD == 0) thresholds[row] = prefix;
}
