// A step's tokens, sequence by sequence. It needs the arguments `first_slot` and `slots`.

struct Ordered {
  uint token;  // in entry i: the i-th token, once they are sorted by slot and then by position
  uint start;  // in entry i: the first entry of the i-th sequence, or the number of tokens if there are fewer
};
READS(1, Ordered, ordered);

// Within this part of the state. For a slot in another part, it is `slots` or more.
uint slot_of(uint token) { return tokens[token].slot - first_slot; }
