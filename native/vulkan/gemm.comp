// The three products of a linear layer on floats, for many tokens. A unit is 16 terms of the sum.
//   FORWARD     y (tokens, all_rows) = x W^T + bias, for x (tokens, cols)
//   TRANSPOSED  y (tokens, cols) = x W, for x (tokens, all_rows); later parts of W add to it
//   GRADIENT    y (rows, cols) += x^T W, for x (tokens, all_rows), where W (tokens, cols) is the layer's input
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

const uint FORWARD = 0, TRANSPOSED = 1, GRADIENT = 2;
layout(constant_id = 1) const bool ALIGNED = true;
layout(constant_id = 6) const uint PRODUCT = FORWARD;
#include "product.glsl"
#include "matrix.glsl"
#include "tiled.glsl"

READS_QUADS(3, x)

shared vec4 staged[2][4][TILE];  // W or x, quad, line
vec4 ahead[4];                   // this thread's line of the next unit, which loads while the present one is multiplied
uint forward_line;               // FORWARD: which row of W or of x that is

#define EACH_QUAD(quad) [[unroll]] for (uint quad = 0; quad < 4; quad++)

// `size` is the number of results across and down, and of terms in each.
void load(uint unit, uvec3 size) {
  if (PRODUCT == FORWARD && SIDE == 0) {
    float scale = scale_at(forward_line, 16 * unit);
    EACH_QUAD(quad) ahead[quad] = weight_quad(forward_line, 16 * unit + 4 * quad, scale);
  } else if (PRODUCT == FORWARD) {
    EACH_QUAD(quad) ahead[quad] = x_quad(forward_line, 16 * unit + 4 * quad, cols);
  } else {
    uint across = min(gl_WorkGroupID.x * TILE + LINE, size.x - 1);
    uint down = min(gl_WorkGroupID.y * TILE + LINE, size.y - 1);
    EACH_QUAD(quad) [[unroll]] for (uint i = 0; i < 4; i++) {
      uint term = 16 * unit + 4 * quad + i;
      uint at = first_row + (PRODUCT == TRANSPOSED ? down * all_rows + term : term * all_rows + down);
      ahead[quad][i] = term >= size.z ? 0 : SIDE == 0 ? weight_at(term, across) : x[at];
    }
  }
}

void main() {
  uint live = LIVE_ROWS;
  uvec3 size = uvec3(rows, live, cols);
  if (PRODUCT != FORWARD) size = PRODUCT == TRANSPOSED ? uvec3(cols, live, rows) : uvec3(cols, rows, live);
  if (PRODUCT == FORWARD ? !find_share(TILE, TILE) : gl_WorkGroupID.y * TILE >= size.y || live == 0) return;
  if (PRODUCT == FORWARD) forward_line = SIDE == 0 ? weight_row(LINE) : input_row(LINE);
  uint units = ceiling(size.z, 16);
  precise float sums[8][4], totals[8][4];
  EACH_RESULT(i, j) sums[i][j] = 0, totals[i][j] = 0;
  load(0, size);
  for (uint done = 0, unit = 0; done < units; done++, unit = next_unit(unit, units)) {
    EACH_QUAD(quad) staged[SIDE][quad][LINE] = ahead[quad];
    barrier();
    load(min(next_unit(unit, units), units - 1), size);
    for (uint quad = 0; quad < 4; quad++) {
      vec4 inputs[4];
      EACH_DOWN(j) inputs[j] = staged[1][quad][DOWN(j)];
      EACH_ACROSS(i) {
        vec4 weights = staged[0][quad][ACROSS(i)];
        EACH_DOWN(j) sums[i][j] = add_products(sums[i][j], weights, inputs[j]);
      }
    }
    if (unit + LANES >= units) EACH_RESULT(i, j) totals[i][j] += sums[i][j], sums[i][j] = 0;
    barrier();
  }
  bool adds = PRODUCT == GRADIENT || first_row != 0;
  float results[8][4] = totals;
  EACH_RESULT_IN_TURN(i, j) {
    uint across = gl_WorkGroupID.x * TILE + ACROSS(i), down = gl_WorkGroupID.y * TILE + DOWN(j);
    uint at = down * cols + across;
    if (PRODUCT == FORWARD) finish(DOWN(j), ACROSS(i), results[i][j]);
    else if (across < size.x && down < size.y) y[at] = (adds ? y[at] : 0) + results[i][j];
  }
}
