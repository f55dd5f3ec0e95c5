// Rounds each row to signed integers of widths[index] bits under its largest magnitude. A workgroup has one row.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 64) in;
#include "reduce.glsl"
#include "rounding.glsl"

layout(push_constant) uniform Arguments { RANGE; uint width, index; };

READS(1, float, x);
READS(2, float, widths);
WRITES(3, float, y);

void main() {
  uint row = gl_WorkGroupID.y, peak = floatBitsToUint(1e-20);
  if (row >= LIVE_ROWS) return;
  for (uint k = THREAD; k < width; k += 64) peak = max(peak, peak_bits(vec4(x[row * width + k])));
  peak = group_max(peak);
  float factor = divided(float((1 << int(widths[index]) - 1) - 1), uintBitsToFloat(peak));
  float step = peak < INFINITE ? divided(1, factor) : uintBitsToFloat(QUIET_NAN);
  for (uint k = THREAD; k < width; k += 64) y[row * width + k] = roundEven(x[row * width + k] * factor) * step;
}
