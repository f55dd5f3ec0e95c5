// An integer that orders as the float does.
uint rank_of(float score) {
  uint bits = floatBitsToUint(score);
  return bits >= SIGN ? ~bits : bits | SIGN;
}

float score_of(uint rank) { return uintBitsToFloat(rank >= SIGN ? rank & ~SIGN : ~rank); }
