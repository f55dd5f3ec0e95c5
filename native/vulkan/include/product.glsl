// What the products share: their arguments, and the order of a sum.
//
// A sum is cut into units, which are dealt out in turn to 16 lanes. Each lane adds its own units in order, and then
// the lanes are added in order. A GEMV gives each lane a thread and a GEMM walks them one after another, so a token's
// result is the same in a batch of any size.

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments {
  RANGE;
  uint rows, cols, group;  // of the weights, or of this part of them
  uint first_row;          // of the part
  uint all_rows;
  uint block;  // inputs per int8 scale
  uint biased;
};

READS(5, float, bias);
WRITES(6, float, y);

const uint LANES = 16;

uint next_unit(uint unit, uint units) { return unit + LANES < units ? unit + LANES : unit % LANES + 1; }

// y is (tokens, all_rows).
void finish(uint token, uint row, float sum) {
  if (token >= LIVE_ROWS || row >= rows) return;
  precise float result = biased != 0 ? sum + bias[first_row + row] : sum;
  y[token * all_rows + first_row + row] = result;
}
