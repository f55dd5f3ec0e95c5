// Integer weights times int8 inputs. A unit is 4 runs of 16 inputs, and a run is one uvec4 of bytes.

layout(constant_id = 13) const uint FORMAT = T1_58;
// Runs under one pair of scales: 1, 2 or 4. With 0 a row has one pair, and its whole sum is an integer.
layout(constant_id = 5) const uint RUNS = 0;
#include "codes.glsl"

READS(1, uvec4, words);
READS(2, float, scales);  // (rows, groups)
READS(3, uvec4, codes);   // (tokens, units * 4)
READS(4, float, steps);   // (tokens, blocks)

#ifdef INT8_DOT
#extension GL_EXT_spirv_intrinsics : require
// OpSDot, on operands in the format PackedVectorFormat4x8Bit (0).
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int signed_dot(uint a, uint b, spirv_literal int format);

int byte_dot(uint a, uint b) { return signed_dot(a, b, 0); }
#else
int byte_dot(uint a, uint b) {
  ivec4 products = (ivec4(a) << ivec4(24, 16, 8, 0) >> 24) * (ivec4(b) << ivec4(24, 16, 8, 0) >> 24);
  return products.x + products.y + products.z + products.w;
}
#endif

// The result is 2^(8 - BITS) times too large. It fits even for the widest layer, of 131072 inputs.
int run_dot(uvec4 a, uvec4 b) {
  return byte_dot(a.x, b.x) + byte_dot(a.y, b.y) + byte_dot(a.z, b.z) + byte_dot(a.w, b.w);
}

#define EACH_RUN(run) [[unroll]] for (uint run = 0; run < 4; run++)
#define EACH_STORED(i) [[unroll]] for (uint i = 0; i < BITS / 2; i++)

// Where `words` has a row's unit, which is BITS / 2 of them.
uint unit_start(uint row, uint unit) { return row * row_words(cols) / 4 + unit * BITS / 2; }

uvec4 weight_run(uvec4 stored[4], uint run) {
  uvec4 bytes;
  [[unroll]] for (uint i = 0; i < 4; i++) {
    uint quad = 4 * run + i;
    uvec3 at = quad / BUNDLE_QUADS * BUNDLE_WORDS + min(uvec3(0, 1, 2), BUNDLE_WORDS - 1);
    uvec3 bundle = uvec3(stored[at.x / 4][at.x % 4], stored[at.y / 4][at.y % 4], stored[at.z / 4][at.z % 4]);
    bytes[i] = quad_of(bundle, quad % BUNDLE_QUADS);
  }
  return bytes;
}

uvec4 input_run(uint token, uint unit, uint run) { return codes[(token * ceiling(cols, UNIT) + unit) * 4 + run]; }

bool ends_segment(uint run) { return RUNS != 0 && (run + 1) % max(RUNS, 1) == 0; }

// Where a matrix with one value for each `size` inputs has that of a run.
uint scale_index(uint row, uint unit, uint run, uint size) {
  return row * ceiling(cols, size) + min(unit * UNIT + 16 * run, cols - 1) / size;
}

float sum_of(int dot) { return float(dot >> 8 - BITS); }  // undoes run_dot's factor

float add_scaled(float sum, float dot, float scale, float step) {
  precise float result = fma(dot, scale * step, sum);
  return result;
}
