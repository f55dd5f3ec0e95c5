// Integer weights from the bytes of a model file to the layout of codes.glsl. A thread makes one bundle.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { RANGE; uint rows, cols, row_bytes; };
layout(constant_id = 2) const uint FORMAT = T1_58;
#include "codes.glsl"

READS(1, uint, stored);
WRITES(2, uint, words);

// A file has i5 and i6 in whole words: for each 32 codes, four with their low nibbles, and then their upper bits.
int split_code_at(uint row, uint k) {
  const uint upper_bits = FORMAT == I5 ? 1 : 2;
  uint first = row * (row_bytes / 4) + k / 32 * (4 + upper_bits), quad = k / 4 % 8, byte = 8 * (k % 4);
  uint low = stored[first + quad / 2] >> byte + quad % 2 * 4 & 15;
  uint upper = stored[first + 4 + quad * upper_bits / 8] >> byte + quad * upper_bits % 8 & (1u << upper_bits) - 1;
  return int(upper << 4 | low) + LOWEST_CODE;
}

int code_at(uint row, uint k) {
  if (BITS == 6) return split_code_at(row, k);
  uint at = row * row_bytes + (FORMAT == T1_58 ? k / 5 : FORMAT == I4 ? k / 2 : k);
  uint bits = stored[at / 4] >> 8 * (at % 4) & 255;
  if (FORMAT == I8) return int(bits);
  if (FORMAT == I4) return int(bits >> 4 * (k % 2) & 15) - 8;
  const uint thirds[5] = {65536, 21846, 7282, 2428, 810};  // 2^16 / 3^i, rounded up: exact for a byte
  return int((bits * thirds[k % 5] >> 16) % 3) - 1;
}

void main() {
  uint at = FLAT_GROUP * 128 + THREAD, row = at / row_bundles(cols), start = at % row_bundles(cols) * BUNDLE_CODES;
  if (row >= rows) return;
  uvec3 bundle = uvec3(0);
  [[loop]] for (uint i = 0; i < BUNDLE_CODES; i++) if (start + i < cols) bundle |= placed(code_at(row, start + i), i);
  SET_BUNDLE(words, at, bundle);
}
