// Roundings that must equal the CPU's, where Vulkan allows a device some freedom.

// a / b for normal numbers, correctly rounded: a device may be 2.5 units of the last place off.
float divided(float a, float b) {
  uint bits_a = floatBitsToUint(a), bits_b = floatBitsToUint(b);
  uint top = bits_a & 0x7FFFFFu | 0x800000u, bottom = bits_b & 0x7FFFFFu | 0x800000u;
  uint shift = top < bottom ? 24 : 23;  // the quotient gets 24 bits
  uint quotient = uint(float(top) / float(bottom) * float(1u << shift));
  int rest = int((top << shift) - quotient * bottom);  // small, so it survives the wrap-around
  [[unroll]] for (uint i = 0; i < 4; i++) {
    int change = int(2 * rest > int(bottom)) - int(2 * rest < -int(bottom));
    quotient += change;
    rest -= change * int(bottom);
  }
  uint exponent = (bits_a >> 23 & 255) - (bits_b >> 23 & 255) + 149 - shift;  // the quotient's top bit adds 1
  return uintBitsToFloat((bits_a ^ bits_b) & SIGN | (exponent << 23) + quotient);
}

// The nearest f16, saturating. packHalf2x16 may truncate, and may flush what is below 2^-14 to zero.
uint f16_bits(float x) {
  uint bits = floatBitsToUint(x), size = min(bits & ~SIGN, floatBitsToUint(65504.0)), result;
  if ((bits & ~SIGN) > INFINITE) result = 0x7E00;
  else if (size < floatBitsToUint(1.0 / 16384)) result = uint(roundEven(uintBitsToFloat(size) * 16777216.0));
  else result = (size + 0xFFFu + (size >> 13 & 1) >> 13) - (127 - 15 << 10);
  return (bits & SIGN) >> 16 | result;
}

// The f16 in the low bits. unpackHalf2x16 may flush too: products can bear that, but a moment is a divisor.
float from_f16(uint bits) {
  float small = float(bits & 0x3FF) * ((bits & 0x8000) == 0 ? 1.0 / 16777216 : -1.0 / 16777216);
  return (bits & 0x7C00) == 0 ? small : unpackHalf2x16(bits).x;
}

uint pack_f16(vec2 pair) { return f16_bits(pair.x) | f16_bits(pair.y) << 16; }
vec2 unpack_f16(uint word) { return vec2(from_f16(word), from_f16(word >> 16)); }
float to_f16(float x) { return from_f16(f16_bits(x)); }

float to_bf16(float x) {
  uint bits = roundable_bits(x);
  return uintBitsToFloat(bits + 0x7FFFu + (bits >> 16 & 1) & 0xFFFF0000u);
}

// Magnitudes order as their bits do, and a NaN is then the largest instead of being dropped.
uint peak_bits(vec4 v) {
  uvec4 bits = floatBitsToUint(v) & ~SIGN;
  return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// BitNet's rounding to int8: the factor on the values, and the step between two codes.
vec2 int8_scales(uint peak) {
  if (peak >= INFINITE) return vec2(0, uintBitsToFloat(QUIET_NAN));
  float factor = divided(127.0, max(uintBitsToFloat(peak), 1e-5));
  return vec2(factor, divided(1.0, factor));
}

// Four int8 codes, as the bytes of a word.
uint int8_bytes(vec4 v, float factor) {
  precise vec4 scaled = v * factor;
  uvec4 bytes = uvec4(ivec4(roundEven(scaled)) & 255) << uvec4(0, 8, 16, 24);
  return bytes.x | bytes.y | bytes.z | bytes.w;
}

ivec4 unpack_bytes(uint word) { return ivec4(word) << ivec4(24, 16, 8, 0) >> 24; }
