// Multiplies a gradient by the size of its latents' scales.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { RANGE; uint rows, cols, group; };

READS(1, float, scales);
WRITES(2, float, gradient);

void main() {
  uint at = FLAT_GROUP * 128 + THREAD;
  if (at < rows * cols) gradient[at] *= abs(scales[at / cols * ceiling(cols, group) + at % cols / group]);
}
