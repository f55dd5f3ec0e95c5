// Activation functions. All but relu2 are x * sigmoid(u(x)).

const uint NO_FUNCTION = 0, GELU = 1, SILU = 2, RELU2 = 3, TANH_GELU = 4;
layout(constant_id = 10) const uint FUNCTION = NO_FUNCTION;

// u(x), or x u'(x) with a `cube` of 3.
float exponent(float x, float cube) {
  precise float u = FUNCTION == GELU ? 1.702 * x : x;
  if (FUNCTION == TANH_GELU) u = 1.59576912 * (x + cube * 0.044715 * x * x * x);
  return u;
}

float sigmoid(float u) {
  precise float result = 1 / (1 + exp(min(-u, 80.0)));  // division is only defined below 2^126
  return result;
}

float activated(float x) {
  precise float result = FUNCTION == RELU2 ? (x < 0 ? 0 : x * x) : x * sigmoid(exponent(x, 1));
  return result;
}

float activation_slope(float x) {
  float share = sigmoid(exponent(x, 1));
  return FUNCTION == RELU2 ? 2 * max(x, 0) : share * (1 + (1 - share) * exponent(x, 3));
}
