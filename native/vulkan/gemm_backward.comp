// The two products of a linear layer's backward pass, from dy (tokens, all_rows).
//   TRANSPOSED  y (tokens, cols) = dy W; later parts of W add to it
//   GRADIENT    y (rows, cols) += dy^T W, where W (tokens, cols) is the layer's input
// BY_EXPERT, picks (see routes.glsl) take the place of tokens, and `all_rows` are those of one expert. The grid is then
// (cols / 64, batches) for TRANSPOSED, and (cols / 64, all_rows / 64, experts) for GRADIENT.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

const uint TRANSPOSED = 1, GRADIENT = 2;
layout(local_size_x = 128) in;
layout(constant_id = 6) const uint PRODUCT = TRANSPOSED;
layout(constant_id = 7) const bool BY_EXPERT = false;
layout(push_constant) uniform Arguments {
  RANGE;
  uint rows, cols, group, first_row;  // of this part of the weights, or of their gradient
  uint all_rows;
  uint experts, chosen;
  uint sharing;  // picks that read the same input
};
const bool ALIGNED = false;
#include "lanes.glsl"
#include "matrix.glsl"
#include "routes.glsl"
#include "tiled.glsl"
#include "float_tile.glsl"

READS(3, float, dy);
WRITES(6, float, y);
READS(7, uint, batches);
READS(8, Chosen, by_expert);

// A workgroup's share, which find_share sets.
uint token_start, live_tokens;  // BY_EXPERT, the start is a batch's number
uint row_start, live_rows;      // those rows of this part that belong to its expert
uint column_start;              // where dy has the first of them

bool find_share() {
  uint expert = gl_WorkGroupID.z;
  if (!BY_EXPERT) {
    token_start = PRODUCT == TRANSPOSED ? gl_WorkGroupID.y * TILE_TOKENS : 0;
    live_tokens = LIVE_ROWS - min(LIVE_ROWS, token_start);
  } else if (PRODUCT == TRANSPOSED) {
    token_start = gl_WorkGroupID.y;
    live_tokens = batches[batch_start(token_start, TILE_TOKENS) + BATCH_COUNT];
    expert = batches[batch_start(token_start, TILE_TOKENS) + BATCH_EXPERT];
  } else {
    token_start = by_expert[expert].first_batch;
    live_tokens = by_expert[expert].picks;
  }
  uint start = max(expert * all_rows, first_row), end = min((expert + 1) * all_rows, first_row + rows);
  if (PRODUCT == GRADIENT) start += gl_WorkGroupID.y * TILE_TOKENS;
  row_start = start - first_row;
  live_rows = end - start;
  column_start = start - expert * all_rows;
  return live_tokens != 0 && start < end;
}

uint token_at(uint n) {
  if (!BY_EXPERT) return token_start + n;
  return batches[batch_start(token_start + n / TILE_TOKENS, TILE_TOKENS) + BATCH_PICKS + n % TILE_TOKENS];
}

#define TERMS (PRODUCT == TRANSPOSED ? live_rows : live_tokens)
#define LIVE_DOWN (PRODUCT == TRANSPOSED ? live_tokens : live_rows)

float operand(uint line, uint term) {
  if (line < TILE_ROWS) {
    uint row = PRODUCT == TRANSPOSED ? row_start + term : token_at(term) / (BY_EXPERT ? sharing : 1);
    return weight_at(row, min(gl_WorkGroupID.x * TILE_ROWS + line, cols - 1));
  }
  uint down = min(line - TILE_ROWS, LIVE_DOWN - 1);
  uint token = token_at(PRODUCT == TRANSPOSED ? down : term);
  return dy[token * all_rows + column_start + (PRODUCT == TRANSPOSED ? term : down)];
}

void load_line(uint line, uint unit, out vec4 quads[4]) {
  EACH_QUAD(quad) [[unroll]] for (uint i = 0; i < 4; i++) {
    uint term = 16 * unit + 4 * quad + i;
    quads[quad][i] = term < TERMS ? operand(line, term) : 0;
  }
}

void finish(uint down, uint across, float sum) {
  uint column = gl_WorkGroupID.x * TILE_ROWS + across;
  if (down >= LIVE_DOWN || column >= cols) return;
  uint at = (PRODUCT == TRANSPOSED ? token_at(down) : row_start + down) * cols + column;
  y[at] = (PRODUCT == GRADIENT || column_start != 0 ? y[at] : 0) + sum;
}

void main() {
  if (!find_share()) return;
  multiply(TERMS);
  FINISH_EACH(finish, totals)
}
