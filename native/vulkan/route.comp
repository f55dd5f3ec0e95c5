// Chooses a row's likeliest experts, one in each round. A workgroup has one row.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x_id = 0) in;
#include "ranks.glsl"
#include "reduce.glsl"

layout(constant_id = 1) const bool RENORMALIZE = true;
layout(push_constant) uniform Arguments { RANGE; uint experts, chosen; };

READS(1, float, logits);
WRITES(2, float, y);  // (rows, 2, chosen): the numbers, then the probabilities

#define ROW gl_WorkGroupID.y
#define EACH_OWN(i, count) for (uint i = THREAD; i < count; i += gl_WorkGroupSize.x)

float logit(uint expert) { return logits[ROW * experts + expert]; }

// Two integers that order the experts, by the first and then the second. No two have the same, not even NaNs.
uvec2 merit_of(uint expert) {
  float score = logit(expert);
  return uvec2(rank_of(floatBitsToUint(score) == SIGN ? 0 : score), ~expert);  // -0 ties with 0
}

bool is_below(uvec2 a, uvec2 b) { return a.x < b.x || a.x == b.x && a.y < b.y; }

// The highest merit of all, or of those below `last`.
uvec2 next_best(bool is_first, uvec2 last) {
  uvec2 best = uvec2(0);
  EACH_OWN(expert, experts) {
    uvec2 merit = merit_of(expert);
    if ((is_first || is_below(merit, last)) && is_below(best, merit)) best = merit;
  }
  uint rank = group_max(best.x);
  return uvec2(rank, group_max(best.x == rank ? best.y : 0));
}

float power_of(uint expert, float top) {
  precise float exponent = logit(expert) - top;
  return exponent < -200 ? 0 : exp(exponent);
}

void main() {
  if (ROW >= LIVE_ROWS) return;
  uvec2 merit = uvec2(0);
  float top = 0;
  precise float total = 0;
  for (uint choice = 0; choice < chosen; choice++) {
    merit = next_best(choice == 0, merit);
    uint expert = ~merit.y;
    if (choice == 0) top = logit(expert);
    if (RENORMALIZE) total += power_of(expert, top);
    if (THREAD == choice % gl_WorkGroupSize.x) y[2 * ROW * chosen + choice] = expert;  // it reads that again below
  }
  if (!RENORMALIZE) {
    EACH_OWN(expert, experts) total += power_of(expert, top);
    total = group_sum(total);
  }
  EACH_OWN(choice, chosen)
    y[(2 * ROW + 1) * chosen + choice] = power_of(uint(y[2 * ROW * chosen + choice]), top) / total;
}
