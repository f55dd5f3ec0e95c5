// The order of a product's float sum.
//
// A sum is cut into units, which are dealt out in turn to 16 lanes. Each lane adds its own units in order, and then
// the lanes are added in order. A GEMV gives each lane a thread and a GEMM walks them one after another, so a token's
// result is the same in a batch of any size.

const uint LANES = 16;

bool ends_lane(uint unit, uint units) { return unit + LANES >= units; }

// After the last unit, it gives one that exists.
uint next_unit(uint unit, uint units) {
  return min(ends_lane(unit, units) ? unit % LANES + 1 : unit + LANES, units - 1);
}
