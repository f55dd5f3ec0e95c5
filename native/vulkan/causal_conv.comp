// A convolution along the sequence. A thread has one column of one token, and the grid is (width / 128, tokens).
// The first pass reads earlier rows from the step or, before that, from the state. The second, which STORES, puts each
// sequence's last rows into the state. That is a ring (slots, taps - 1, width), so no row ever moves.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 1) const bool STORES = false;
layout(push_constant) uniform Arguments { RANGE; uint width, taps, first_slot, slots; };
#include "sequences.glsl"

READS(2, float, x);
READS(3, float, weight);  // (taps, width)
WRITES(4, float, state);
WRITES(5, float, y);

#define COLUMN gl_GlobalInvocationID.x

uint state_at(uint slot, uint position) { return (slot * (taps - 1) + position % (taps - 1)) * width + COLUMN; }

// An entry before the first wraps around, and so is past the last.
bool is_in_step(uint entry, uint slot) { return entry < LIVE_ROWS && slot_of(ordered[entry].token) == slot; }

void main() {
  uint entry = gl_WorkGroupID.y;
  if (entry >= LIVE_ROWS || COLUMN >= width) return;
  uint token = ordered[entry].token, slot = slot_of(token), position = tokens[token].position;
  if (slot >= slots) return;
  if (STORES) {
    if (!is_in_step(entry + taps - 1, slot)) state[state_at(slot, position)] = x[token * width + COLUMN];
    return;
  }
  precise float sum = 0;
  for (uint back = 0; back <= min(taps - 1, position); back++) {
    float earlier;
    if (is_in_step(entry - back, slot)) earlier = x[ordered[entry - back].token * width + COLUMN];
    else earlier = state[state_at(slot, position - back)];
    sum = fma(weight[(taps - 1 - back) * width + COLUMN], earlier, sum);
  }
  y[token * width + COLUMN] = sum;
}
