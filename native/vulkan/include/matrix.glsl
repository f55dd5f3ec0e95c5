// Reads weights of any format as floats. It needs the arguments `cols` and `group`, and the constant ALIGNED.

layout(constant_id = 13) const uint FORMAT = F32;
#include "codes.glsl"

READS_QUADS(1, floats)
READS(1, uint, words);
READS(1, uvec2, words2);
READS(2, float, scales);  // (rows, groups)

float scale_at(uint row, uint k) {
  return FORMAT < T1_58 ? 1 : scales[row * ceiling(cols, group) + min(k, cols - 1) / group];
}

vec2 unpack_floats(uint word) {
  return FORMAT == F16 ? unpackHalf2x16(word) : uintBitsToFloat(uvec2(word << 16, word & 0xFFFF0000u));
}

vec4 codes_at(uint row, uint k) {
  uint at = row * row_bundles(cols) + k / BUNDLE_CODES;
  uint quad = quad_of(BUNDLE(words, at), k / 4 % BUNDLE_QUADS);
  return vec4(ivec4(quad) << ivec4(24, 16, 8, 0) >> 32 - BITS);
}

float weight_at(uint row, uint k) {
  uint at = row * cols + k;
  if (FORMAT == F32) return floats[at];
  if (FORMAT < T1_58) return unpack_floats(words[at / 2])[at % 2];
  return codes_at(row, k)[k % 4] * scale_at(row, k);
}

// Columns k to k + 3, with zeros past the row's end. `scale` is scale_at(row, k).
vec4 weight_quad(uint row, uint k, float scale) {
  if (FORMAT == F32) return floats_quad(row, k, cols);
  precise vec4 quad = vec4(0);
  if (FORMAT >= T1_58) {
    quad = codes_at(row, k) * scale;
  } else if (!ALIGNED) {
    [[unroll]] for (uint i = 0; i < 4; i++) if (k + i < cols) quad[i] = weight_at(row, k + i);
  } else if (k < cols) {
    uvec2 pairs = words2[(row * cols + k) / 4];
    quad = vec4(unpack_floats(pairs.x), unpack_floats(pairs.y));
  }
  return quad;
}
