// Integer weights from the bytes of a model file to the layout of codes.glsl. A thread makes one word.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { RANGE; uint rows, cols, row_bytes; };
layout(constant_id = 2) const uint FORMAT = T1_58;
#include "codes.glsl"

READS(1, uint, stored);
WRITES(2, uint, words);

int code_at(uint row, uint k) {
  uint at = row * row_bytes + (FORMAT == T1_58 ? k / 5 : FORMAT == I4 ? k / 2 : k);
  uint bits = stored[at / 4] >> 8 * (at % 4) & 255;
  if (FORMAT == I8) return int(bits);
  if (FORMAT == I4) return int(bits >> 4 * (k % 2) & 15) - 8;
  const uint thirds[5] = {65536, 21846, 7282, 2428, 810};  // 2^16 / 3^i, rounded up: exact for a byte
  return int((bits * thirds[k % 5] >> 16) % 3) - 1;
}

void main() {
  uint at = FLAT_GROUP * 128 + THREAD, row = at / row_words(cols), start = at % row_words(cols) * (32 / BITS), word = 0;
  if (row >= rows) return;
  [[loop]] for (uint i = 0; i < 32 / BITS; i++) if (start + i < cols) word |= placed(code_at(row, start + i), i);
  words[at] = word;
}
