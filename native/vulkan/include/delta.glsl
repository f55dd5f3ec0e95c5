// What the delta rule and its gradient share.

const float EPSILON = 1e-6;  // on the sums of squares of q and k

// log(1 + e^v), by the series of log(1 + e) = 2 atanh(e / (2 + e)). Near 1, a device's log may be off by 2^-21.
float softplus(float v) {
  precise float small = exp(-abs(v)), z = small / (2 + small), series = 0;
  [[unroll]] for (int power = 13; power > 0; power -= 2) series = fma(series, z * z, 1.0 / power);
  precise float result = max(v, 0) + 2 * z * series;
  return result;
}

float sigmoid(float v) {
  precise float result = 1 / (1 + exp(min(-v, 80.0)));  // division is only defined below 2^126
  return result;
}

// One token's numbers for one value head, in the gradient.
struct Gates {
  float keep, log_keep;  // the share of S that stays
  float share;           // of the error that S takes up
  float q_to_unit, k_to_unit;
};

// The token after the last of the sequence that starts at `start`. A training step holds whole ones, in order.
uint sequence_end(uint start, uint live) {
  uint end = start + 1;
  while (end < live && tokens[end].position != 0) end++;
  return end;
}
