// Sorts the picks by expert, into batches of up to `size`. A workgroup has one expert, and a thread a run of picks.
//
// An expert's first batch has the number (the picks of all earlier experts) / size + expert. That leaves room for all
// of theirs, and each workgroup can count it alone. The batches in between are marked empty.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { RANGE; uint experts, chosen, size, batch_count; };
#include "routes.glsl"

WRITES(1, uint, batches);
WRITES(2, Chosen, by_expert);

shared uvec2 counted[128];  // by each thread: the picks of earlier experts, and of this one

#define EACH_OWN(pick) for (uint pick = THREAD * run; pick < min((THREAD + 1) * run, picks); pick++)

void main() {
  uint expert = gl_WorkGroupID.x, picks = LIVE_ROWS * chosen, run = ceiling(picks, 128);
  uvec2 found = uvec2(0);
  EACH_OWN(pick) found += uvec2(expert_of(pick) < expert, expert_of(pick) == expert);
  counted[THREAD] = found;
  barrier();
  uint earlier = 0, own = 0, place = 0;
  for (uint thread = 0; thread < 128; thread++) {
    if (thread == THREAD) place = own;
    earlier += counted[thread].x;
    own += counted[thread].y;
  }

  uint start = earlier / size + expert;
  EACH_OWN(pick) {
    if (expert_of(pick) != expert) continue;
    batches[batch_start(start + place / size, size) + BATCH_PICKS + place % size] = pick;
    place++;
  }
  uint end = expert + 1 < experts ? (earlier + own) / size + expert + 1 : batch_count;
  for (uint batch = start + THREAD; batch < end; batch += 128) {
    batches[batch_start(batch, size) + BATCH_EXPERT] = expert;
    batches[batch_start(batch, size) + BATCH_COUNT] = min(size, own - min(own, (batch - start) * size));
  }
  if (THREAD == 0) by_expert[expert] = Chosen(start, own);
}
