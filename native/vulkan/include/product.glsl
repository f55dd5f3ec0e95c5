// What the forward products share: their arguments, a workgroup's share of the work, and what follows a sum.
// In a product by experts, picks (see routes.glsl) take the place of tokens, and `all_rows` are those of one expert.

const uint NO_EXPERTS = 0, BY_PICK = 1, BY_BATCH = 2;  // what the grid's second axis counts, if not runs of tokens
layout(local_size_x = 128) in;
layout(constant_id = 7) const uint ROUTING = NO_EXPERTS;
layout(push_constant) uniform Arguments {
  RANGE;
  uint rows, cols, group;  // of the weights, or of this part of them
  uint first_row;          // of the part
  uint all_rows;
  uint block;  // inputs per int8 scale
  uint biased, has_residual;
  uint experts, chosen;
  uint sharing;  // picks that read the same input
  float epsilon;
};
#include "activation.glsl"
#include "lanes.glsl"
#include "routes.glsl"

READS(5, float, bias);
WRITES(6, float, y);
READS(7, uint, batches);
READS(10, float, residual);

// A workgroup's share, which find_share sets. Below, `n` counts from its first token, and `r` from its first row.
uint live_tokens;
uint token_start;   // or, BY_BATCH, the word that holds its first pick
uint row_start;     // in this part of the weights; an expert that begins in an earlier part makes it wrap around
uint column_start;  // in y

// For workgroups of `height` rows and `size` tokens. False if this one has nothing to do.
bool find_share(uint height, uint size) {
  token_start = gl_WorkGroupID.y * size;
  if (ROUTING == NO_EXPERTS) {
    live_tokens = min(size, LIVE_ROWS - min(LIVE_ROWS, token_start));
    row_start = gl_WorkGroupID.x * height;
    column_start = first_row + row_start;
    return live_tokens != 0;
  }
  uint expert;
  if (ROUTING == BY_PICK) {
    if (token_start >= LIVE_ROWS * chosen) return false;
    live_tokens = 1;
    expert = expert_of(token_start);
  } else {
    uint batch = batch_start(gl_WorkGroupID.y, size);
    live_tokens = batches[batch + BATCH_COUNT];
    expert = batches[batch + BATCH_EXPERT];
    token_start = batch + BATCH_PICKS;
  }
  column_start = gl_WorkGroupID.x * height;
  row_start = expert * all_rows + column_start - first_row;
  return live_tokens != 0 && row_start + height - 1 < rows + height - 1;
}

uint result_row(uint n) { return ROUTING == BY_BATCH ? batches[token_start + n] : token_start + n; }

// Past the end of the share, these two give a row that exists. `finish` drops what is made of it.
uint input_row(uint n) { return result_row(min(n, live_tokens - 1)) / (ROUTING == NO_EXPERTS ? 1 : sharing); }
uint weight_row(uint r) { return min(row_start + r, rows - 1); }

// Stores function(sum + bias) * up + residual, with the bits that separate ops would give. y is (tokens, all_rows).
void finish_gated(uint n, uint r, float sum, float up) {
  uint column = column_start + r;
  if (n >= live_tokens || row_start + r >= rows || column >= all_rows) return;
  uint at = result_row(n) * all_rows + column;
  precise float result = biased != 0 ? sum + bias[column] : sum;
  if (FUNCTION != NO_FUNCTION) result = activated(result) * up;
  if (has_residual != 0) result += residual[at];
  y[at] = result;
}

void finish(uint n, uint r, float sum) { finish_gated(n, r, sum, 1); }
