// Stochastic rounding, as in `ternkit._program.reference.compact`. The step's number is the sixth entry of a schedule.

uvec2 scrambled(uvec2 x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

uvec2 dice(uint seed, float step, uvec2 element) { return scrambled(scrambled(uvec2(seed + uint(step))) + element); }

// The bits of floats but the last `dropped`, rounded up with the chance that those stand for.
uvec2 cut(vec2 x, uvec2 thrown, uint dropped) {
  return uvec2(roundable_bits(x.x), roundable_bits(x.y)) + (thrown >> 32 - dropped) >> dropped;
}
