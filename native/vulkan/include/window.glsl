// The first position that a token sees. Attention without a window has one longer than any sequence.
uint oldest_key(uint position, uint window) { return position - min(position, window - 1); }
