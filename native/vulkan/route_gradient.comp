// The gradient of a Route's logits. A thread has one expert of one row.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 1) const bool RENORMALIZE = true;
layout(push_constant) uniform Arguments { RANGE; uint experts, chosen; };
#include "routes.glsl"

READS(1, float, logits);
READS(2, float, dy);  // laid out as `routes` is
WRITES(3, float, y);

void main() {
  uint row = gl_WorkGroupID.y, expert = gl_GlobalInvocationID.x, probabilities = (2 * row + 1) * chosen;
  if (row >= LIVE_ROWS || expert >= experts) return;
  float below_best = logits[row * experts + expert] - logits[row * experts + expert_of(row * chosen)];
  float probability = RENORMALIZE ? 0 : routes[probabilities] * exp(max(below_best, -200.0));
  float own = 0, mean = 0;
  for (uint choice = 0; choice < chosen; choice++) {
    mean += routes[probabilities + choice] * dy[probabilities + choice];
    if (expert_of(row * chosen + choice) != expert) continue;
    probability = routes[probabilities + choice];
    own = dy[probabilities + choice];
  }
  y[row * experts + expert] = probability * (own - mean);
}
