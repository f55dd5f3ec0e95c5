// An integer that orders as the float does.
uint rank_of(float score) {
  uint bits = floatBitsToUint(score);
  return bits >= SIGN ? ~bits : bits | SIGN;
}
