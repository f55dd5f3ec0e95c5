// Stochastic rounding, as in `ternkit._program.reference.compact`. The step's number is the sixth entry of a schedule.

uvec2 scrambled(uvec2 x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

uvec2 random_bits(uint seed, float step, uvec2 at) { return scrambled(scrambled(uvec2(seed + uint(step))) + at); }

// Drops the last `dropped` bits of floats, rounding stochastically.
uvec2 cut(vec2 x, uvec2 noise, uint dropped) {
  return uvec2(roundable_bits(x.x), roundable_bits(x.y)) + (noise >> 32 - dropped) >> dropped;
}
