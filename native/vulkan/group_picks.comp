// Sorts the picks by expert, into batches of up to `size`. A workgroup has one expert.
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

shared uint earlier, placed;  // picks: of earlier experts, and of this one so far

#define EACH_OWN(i, start, end) for (uint i = start + THREAD; i < end; i += 128)

void main() {
  uint expert = gl_WorkGroupID.x, picks = LIVE_ROWS * chosen, words = BATCH_PICKS + size, found = 0;
  if (THREAD == 0) earlier = 0, placed = 0;
  barrier();
  EACH_OWN(pick, 0, picks) found += uint(expert_of(pick) < expert);
  atomicAdd(earlier, found);
  barrier();
  uint start = earlier / size + expert;
  EACH_OWN(pick, 0, picks) {
    if (expert_of(pick) != expert) continue;
    uint place = atomicAdd(placed, 1);  // in any order, since no result depends on its place
    batches[(start + place / size) * words + BATCH_PICKS + place % size] = pick;
  }
  barrier();
  uint end = expert + 1 < experts ? (earlier + placed) / size + expert + 1 : batch_count;
  EACH_OWN(batch, start, end) {
    batches[batch * words + BATCH_EXPERT] = expert;
    batches[batch * words + BATCH_COUNT] = min(size, placed - min(placed, (batch - start) * size));
  }
}
