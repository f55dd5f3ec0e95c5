// Which experts the rows have chosen. It needs the arguments `experts` and `chosen`.
//
// A pick is one choice of one row, and has the number row * chosen + choice. A batch is some picks of one expert, as
// words: the expert, how many picks there are, and then room for a fixed number of them.

const uint BATCH_EXPERT = 0, BATCH_COUNT = 1, BATCH_PICKS = 2;

uint batch_start(uint batch, uint size) { return batch * (BATCH_PICKS + size); }

// An expert's picks, in ascending order, fill consecutive batches.
struct Chosen {
  uint first_batch, picks;
};

READS(7, float, routes);  // a Route's result

uint expert_of(uint pick) { return min(uint(routes[pick + pick / chosen * chosen]), experts - 1); }
