// y = x W^T + bias for many tokens, with float inputs and weights of any format.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(constant_id = 1) const bool ALIGNED = true;
#include "product.glsl"
#include "matrix.glsl"
#include "tiled.glsl"
#include "float_tile.glsl"

READS_QUADS(3, x)

void load_line(uint line, uint unit, out vec4 quads[4]) {
  if (line < TILE_ROWS) {
    float scale = scale_at(weight_row(line), 16 * unit);
    EACH_QUAD(quad) quads[quad] = weight_quad(weight_row(line), 16 * unit + 4 * quad, scale);
  } else {
    uint row = input_row(line - TILE_ROWS);
    EACH_QUAD(quad) quads[quad] = x_quad(row, 16 * unit + 4 * quad, cols);
  }
}

void main() {
  if (!find_share(TILE_ROWS, TILE_TOKENS)) return;
  multiply(cols);
  FINISH_EACH(finish, totals)
}
