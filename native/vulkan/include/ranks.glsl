// An integer that orders as the float does.
uint rank_of(float score) {
  uint bits = floatBitsToUint(score);
  return bits >= 0x80000000u ? ~bits : bits | 0x80000000u;
}
