// y = amplitude * cos or sin(position * frequency). Vulkan's own sin is good to 11 bits, and only up to pi.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { RANGE; uint width; float amplitude; };

READS(1, vec2, columns);  // the frequency, and 1 for a cosine
WRITES(2, float, y);

// The fraction of a whole turn that an angle from 0 to 2^24 leaves, in units of 2^-32.
uint turns(float angle) {
  uint bits = floatBitsToUint(angle), digits = bits & 0x7FFFFFu | 0x800000u, high, middle, carry, low;
  umulExtended(digits, 0x28BE60DBu, high, middle);  // 2^64 / (2 pi), in two halves
  umulExtended(digits, 0x9391054Au, carry, low);
  middle = uaddCarry(middle, carry, carry);
  high += carry;
  uint shift = 150 - min(bits >> 23, 150);
  if (shift >= 32) return shift >= 64 ? 0 : high >> shift - 32;
  return shift == 0 ? middle : middle >> shift | high << 32 - shift;
}

void main() {
  uint k = gl_GlobalInvocationID.x, token = gl_WorkGroupID.y;
  if (token >= LIVE_ROWS || k >= width) return;
  precise float angle = float(tokens[token].position) * columns[k].x;
  uint phase = turns(angle) + (uint(columns[k].y) << 30), quarter = phase + (1u << 29) >> 30;
  float x = float(int(phase - (quarter << 30))) * (6.28318531 / 4294967296.0), s = x * x;  // within pi / 4
  float sine = x + x * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
  float cosine = 1 + s * (-1.0 / 2 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320))));
  y[token * width + k] = (quarter >= 2 ? -amplitude : amplitude) * (quarter % 2 == 0 ? sine : cosine);
}
