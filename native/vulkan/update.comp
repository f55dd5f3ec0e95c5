// One optimiser step, which leaves the gradient zero. A thread has two elements: one word of 16-bit values.
// Muon runs it twice: DIRECTION leaves its direction in the gradient, and GIVEN applies what became of that.
// GIVEN also applies the steps that blocks.comp makes.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "noise.glsl"
#include "rounding.glsl"

const uint SGD = 0, SGD_MOMENTUM = 1, ADAM = 2, ADAMW = 3, ADAMWQUANT = 4, DIRECTION = 5, GIVEN = 6;
layout(local_size_x = 128) in;
layout(constant_id = 1) const uint RULE = SGD;
layout(constant_id = 2) const uint FORMAT = F32;  // of the moments
layout(constant_id = 3) const bool IS_BF16 = false;  // the weight
layout(push_constant) uniform Arguments {
  RANGE;
  uint rows, cols, first_row, seed;
  float rate, decay, epsilon, size;  // `size` multiplies a given step
  float beta1, beta2, share1, share2;  // a moment becomes beta times itself plus a share of the new value
};

WRITES(1, uint, weight);
WRITES(2, float, gradient);
WRITES(3, uint, first_moment);
WRITES(4, uint, second_moment);
READS(5, float, schedule);  // factors on the rate, the gradient, and the first and second moment; see noise.glsl
READS(6, vec4, scales);     // see moment_scales

uvec2 at;  // the last thread of an odd count has the same element twice

// Updates a moment, and returns it as stored.
vec2 advance(uint moment, vec2 value) {
  vec2 before = vec2(FORMAT == F32 ? 1 : moment == 0 ? 1.0 / 4096 : 1.0 / (4096 * 4096)), after = before;
  if (RULE == ADAMWQUANT) {
    vec4 x_row = scales[at.x / cols], y_row = scales[at.y / cols];
    before = vec2(x_row[moment], y_row[moment]), after = vec2(x_row[2 + moment], y_row[2 + moment]);
  }
  uvec2 words = FORMAT == F32 ? at : at.xx / 2;
  uvec2 bits = moment == 0 ? uvec2(first_moment[words.x], first_moment[words.y])
                           : uvec2(second_moment[words.x], second_moment[words.y]);
  vec2 old = (FORMAT == F32 ? uintBitsToFloat(bits) : unpack_f16(bits.x)) * before;
  if (at.x == at.y) old.y = old.x;
  vec2 next = moment == 0 ? beta1 * old + share1 * value : beta2 * old + share2 * value;
  bits = FORMAT == F32 ? floatBitsToUint(next) : uvec2(pack_f16(next / after));
  if (moment == 0) first_moment[words.x] = bits.x, first_moment[words.y] = bits.y;
  else second_moment[words.x] = bits.x, second_moment[words.y] = bits.y;
  return FORMAT == F32 ? next : unpack_f16(bits.x) * after;
}

void main() {
  uint start = 2 * (FLAT_GROUP * 128 + THREAD);
  if (start >= rows * cols) return;
  at = uvec2(start, min(start + 1, rows * cols - 1));
  const bool coupled = RULE <= ADAM;  // the decay is part of the gradient
  uvec2 bits = IS_BF16 ? uvec2(weight[at.x / 2]) >> at % 2 * 16 << 16 : uvec2(weight[at.x], weight[at.y]);
  vec2 w = uintBitsToFloat(bits), g = vec2(gradient[at.x], gradient[at.y]);
  g = RULE == GIVEN ? g * size : g * schedule[1] + (coupled ? decay * w : vec2(0));
  vec2 step = g;
  if (RULE == DIRECTION) {
    step = beta1 * advance(0, g) + share1 * g;
    gradient[at.x] = step.x, gradient[at.y] = step.y;
    return;
  }
  if (RULE == SGD_MOMENTUM) step = advance(0, g);
  if (RULE >= ADAM && RULE <= ADAMWQUANT)
    step = advance(0, g) * schedule[2] / (sqrt(advance(1, g * g) * schedule[3]) + epsilon);
  w -= rate * schedule[0] * (step + (coupled ? vec2(0) : decay * w));
  if (IS_BF16) {
    uvec2 halves = cut(w, random_bits(seed, schedule[5], first_row * cols + at), 16);
    weight[at.x / 2] = halves.x | halves.y << 16;
  } else {
    weight[at.x] = floatBitsToUint(w.x), weight[at.y] = floatBitsToUint(w.y);
  }
  gradient[at.x] = 0, gradient[at.y] = 0;
}
