// Sets a packed weight's codes to clip(stored + floor(noise + factor * B A / scale)), as the op Merge describes.
// A thread makes one bundle, and a workgroup counts the codes that it changed.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 128) in;
#include "noise.glsl"
#include "reduce.glsl"
#include "rounding.glsl"

layout(constant_id = 2) const uint FORMAT = T1_58;
layout(push_constant) uniform Arguments {
  RANGE;
  uint rows, cols, group, first_row;
  uint weight_row, b_row;  // where these rows start in the bound parts of the weight and of B
  uint height;             // of one expert's matrix
  uint rank, seed, first_sum;
  float factor;
};
#include "codes.glsl"

WRITES(1, uint, words);
READS(2, float, scales);
READS(3, uint, stored);
READS(4, float, a);
READS(5, float, b);
WRITES(6, float, changes);

// Two halves of 12 bits, whose products are exact.
vec2 halves(float v) {
  float upper = uintBitsToFloat(floatBitsToUint(v) & 0xFFFFF000u);
  precise float lower = v - upper;
  return vec2(upper, lower);
}

// An element of B A, rounded once. The host sums it in f64 when it saves, and must get the same codes. So this keeps
// what each product and each addition loses.
float low_rank(uint row, uint k) {
  precise float sum = 0, lost = 0;
  for (uint i = 0; i < rank; i++) {
    float left = b[(b_row + row) * rank + i], right = a[((first_row + row) / height * rank + i) * cols + k];
    vec2 l = halves(left), r = halves(right);
    precise float product = left * right, total = sum + product, taken = total - sum;
    lost += l.x * r.x - product + l.x * r.y + l.y * r.x + l.y * r.y;
    lost += sum - (total - taken) + (product - taken);
    sum = total;
  }
  precise float result = sum + lost;
  return result;
}

int merged(int code, uint row, uint k, float per_scale) {
  uint noise = random_bits(seed, 0, uvec2((first_row + row) * cols + k)).x >> 8;
  precise float change = low_rank(row, k) * per_scale + float(noise) * (1.0 / 16777216);
  return clamp(code + int(floor(clamp(change, -256.0, 256.0))), LOWEST_CODE, HIGHEST_CODE);
}

void main() {
  uint own = FLAT_GROUP * 128 + THREAD, row = own / row_bundles(cols), start = own % row_bundles(cols) * BUNDLE_CODES;
  if (FLAT_GROUP * 128 >= rows * row_bundles(cols)) return;
  uint changed = 0;
  if (row < rows && start < cols) {
    uint at = weight_row * row_bundles(cols) + own;
    uvec3 base = BUNDLE(stored, at), old = BUNDLE(words, at), bundle = uvec3(0);
    float scale = scales[(weight_row + row) * ceiling(cols, group) + start / group];
    float per_scale = scale == 0 || factor == 0 ? 0 : divided(factor, scale);
    [[loop]] for (uint i = 0; i < min(BUNDLE_CODES, cols - start); i++) {
      bundle |= placed(merged(code_in(base, i), row, start + i, per_scale), i);
      changed += uint(code_in(bundle ^ old, i) != 0);
    }
    SET_BUNDLE(words, at, bundle);
  }
  float count = group_sum(float(changed));
  if (THREAD == 0) changes[first_sum + FLAT_GROUP] = count;
}
