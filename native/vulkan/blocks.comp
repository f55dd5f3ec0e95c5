// Advances the state of adamw8bit or hc8, and turns the gradient into the step; `ternkit._program.reference.compact` has the
// layouts and the reasons. A workgroup has one block of 64 weights, and a thread two of them.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 32) in;
#include "noise.glsl"
#include "reduce.glsl"

layout(constant_id = 1) const bool HC8 = false;
layout(push_constant) uniform Arguments {
  RANGE;
  uint rows, cols, seed;
  uint first_row, gradient_row, state_row;  // where the rows start in the matrix, and in each binding
  float beta1, beta2, share1, share2, epsilon;
};

WRITES(1, float, gradient);
WRITES(2, uint, state);
READS(3, float, schedule);  // see StochasticUpdate

const float LEAST_ROOT = 1e-15, LEAST_PEAK = 1e-18;

float block_peak(vec2 x) { return max(group_max(max(abs(x.x), abs(x.y))), LEAST_PEAK); }
vec2 flushed(vec2 variance) { return mix(variance, vec2(0), lessThan(variance, vec2(1e-30))); }

// Broadcasts a word from thread 0, which will overwrite it: barrier() orders only shared memory.
uint common_word(uint at) { return group_max(THREAD == 0 ? state[at] : 0u); }

vec2 adamw8bit(uint block, vec2 g, uvec2 noise) {
  uint word = state[block + THREAD];
  vec2 v = uintBitsToFloat(common_word(block + 33) - (uvec2(word >> 8, word >> 24) & 255) << 20);
  vec2 ratio = vec2(ivec2(word) << ivec2(24, 8) >> 24) * uintBitsToFloat(common_word(block + 32));
  vec2 m = beta1 * ratio * (sqrt(v) + LEAST_ROOT) + share1 * g;
  v = flushed(beta2 * v + share2 * g * g);
  uvec2 levels = cut(v, noise, 20);
  uint top = group_max(max(levels.x, levels.y));
  uvec2 below = min(top - levels, 255);
  ratio = m / (sqrt(uintBitsToFloat(top - below << 20)) + LEAST_ROOT);
  float scale = block_peak(ratio) / 127;
  uvec2 codes = uvec2(ivec2(clamp(floor(ratio / scale + (vec2(noise & 4095) + 0.5) / 4096), -127, 127)) & 255);
  state[block + THREAD] = codes.x | below.x << 8 | codes.y << 16 | below.y << 24;
  if (THREAD == 0) state[block + 32] = floatBitsToUint(scale), state[block + 33] = top;
  return m * schedule[2] / (sqrt(v * schedule[3]) + epsilon);
}

vec2 hc8(uint block, vec2 g, uvec2 noise) {
  uint at = block + 3 * THREAD;
  ivec3 words = ivec3(state[at], state[at + 1], state[at + 2]);
  float before = uintBitsToFloat(common_word(block + 96));
  vec2 last = vec2(words.x << 16 >> 16, words.y >> 16) * before;
  vec2 v = uintBitsToFloat(uvec2(words.x >> 16 & 0xFFFF, words.z & 0xFFFF) << 15);
  vec2 estimate = vec2(words.y << 16 >> 16, words.z >> 16) * before;
  float scale = block_peak(max(abs(g), abs(estimate))) / 32767;
  ivec2 z = ivec2(roundEven(g / scale)), x = ivec2(roundEven(estimate / scale));
  x += sign(z - x) * (int(schedule[4]) * abs(z - x) >> 15);
  v = flushed(beta2 * v + share2 / 2 * (g - last) * (g - last));
  uvec2 levels = cut(v, noise, 15), zs = uvec2(z & 0xFFFF), xs = uvec2(x & 0xFFFF);
  state[at] = zs.x | levels.x << 16, state[at + 1] = xs.x | zs.y << 16, state[at + 2] = levels.y | xs.y << 16;
  if (THREAD == 0) state[block + 96] = floatBitsToUint(scale);
  estimate = vec2(x) * scale;
  return estimate / (sqrt(v * schedule[3] + estimate * estimate) + epsilon);
}

void main() {
  uint blocks = ceiling(cols, 64), row = FLAT_GROUP / blocks;
  if (row >= rows) return;
  uvec2 k = FLAT_GROUP % blocks * 64 + 2 * THREAD + uvec2(0, 1), at = (gradient_row + row) * cols + k;
  vec2 g = vec2(k.x < cols ? gradient[at.x] : 0, k.y < cols ? gradient[at.y] : 0) * schedule[1];
  uvec2 noise = scrambled(random_bits(seed, schedule[5], (first_row + row) * cols + k));
  uint block = state_row * blocks + FLAT_GROUP;
  vec2 step = HC8 ? hc8(97 * block, g, noise) : adamw8bit(34 * block, g, noise);
  if (k.x < cols) gradient[at.x] = step.x;
  if (k.y < cols) gradient[at.y] = step.y;
}
