// Which experts the rows have chosen. It needs the arguments `experts` and `chosen`.
//
// A pick is one choice of one row, and has the number row * chosen + choice. A batch is some picks of one expert, as
// words: the expert, how many picks there are, and then room for a fixed number of them.

const uint BATCH_EXPERT = 0, BATCH_COUNT = 1, BATCH_PICKS = 2;

READS(7, float, routes);  // a Route's result

uint expert_of(uint pick) { return min(uint(routes[pick + pick / chosen * chosen]), experts - 1); }
