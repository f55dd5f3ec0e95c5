// y = x W^T + bias for a few tokens, with float inputs and weights of any format. A unit is 16 inputs.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(constant_id = 1) const bool ALIGNED = true;
#include "product.glsl"
#include "matrix.glsl"
#include "narrow.glsl"

void main() {
  if (!find_share(TEAMS * ROWS, TOKENS)) return;
  uint input_rows[TOKENS];
  EACH_TOKEN(n) input_rows[n] = input_row(n);
  Norm norm = norm_of(input_rows[0], cols);
  float sums[TOKENS][ROWS];
  EACH_TOKEN(n) EACH_ROW(r) sums[n][r] = 0;
  for (uint start = 16 * LANE; start < cols; start += 16 * LANES) {
    float scale[ROWS];
    EACH_ROW(r) scale[r] = scale_at(weight_row(TEAM * ROWS + r), start);
    [[unroll]] for (uint quad = 0; quad < 4; quad++) {
      vec4 weights[ROWS];
      EACH_ROW(r) weights[r] = weight_quad(weight_row(TEAM * ROWS + r), start + 4 * quad, scale[r]);
      EACH_TOKEN(n) {
        vec4 inputs = normed_quad(input_rows[n], start + 4 * quad, cols, norm);
        EACH_ROW(r) sums[n][r] = add_products(sums[n][r], weights[r], inputs);
      }
    }
  }
  EACH_TOKEN(n) EACH_ROW(r) of_lane[n * ROWS + r][THREAD] = floatBitsToUint(sums[n][r]);
  barrier();
  uint n = LANE / ROWS, r = LANE % ROWS;
  if (n < TOKENS) finish(n, TEAM * ROWS + r, team_sum(n, r));
}
