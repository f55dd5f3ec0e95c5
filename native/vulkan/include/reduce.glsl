// Sums and maxima over a workgroup whose size is a multiple of 16. Every thread must call them.
// They go through shared memory, so they need no subgroup arithmetic, and add in the same order on every device.

const uint GATHERERS = 16;
shared uint of_thread[gl_WorkGroupSize.x], of_gatherer[GATHERERS];

const uint FLOAT_SUM = 0, FLOAT_MAX = 1, UINT_MAX = 2;

uint combined(uint how, uint a, uint b) {
  vec2 floats = uintBitsToFloat(uvec2(a, b));
  if (how == UINT_MAX) return max(a, b);
  return floatBitsToUint(how == FLOAT_SUM ? added(floats.x, floats.y) : max(floats.x, floats.y));
}

uint reduced(uint how, uint bits) {
  of_thread[THREAD] = bits;
  barrier();
  if (THREAD < GATHERERS) {
    [[unroll]] for (uint i = GATHERERS; i < gl_WorkGroupSize.x; i += GATHERERS)
      bits = combined(how, bits, of_thread[THREAD + i]);
    of_gatherer[THREAD] = bits;
  }
  barrier();
  bits = of_gatherer[0];
  [[unroll]] for (uint i = 1; i < GATHERERS; i++) bits = combined(how, bits, of_gatherer[i]);
  return bits;
}

float group_sum(float value) { return uintBitsToFloat(reduced(FLOAT_SUM, floatBitsToUint(value))); }
float group_max(float value) { return uintBitsToFloat(reduced(FLOAT_MAX, floatBitsToUint(value))); }
uint group_max(uint value) { return reduced(UINT_MAX, value); }
