// The layout of integer weights. It needs the constant FORMAT.
//
// A row is padded with zeros to whole units of 64 codes. Codes are in two's complement. Each byte of a word holds
// 8 / BITS of them, the first in its top bits, and the four bytes hold four neighbours: a quad. So a shift and a mask
// turn a word into the operand of a byte dot product, with every code multiplied by 2^(8 - BITS).

const uint UNIT = 64;
const uint BITS = FORMAT == T1_58 ? 2 : FORMAT == I4 ? 4 : 8;
const uint QUADS_PER_WORD = 8 / BITS;
const int HIGHEST_CODE = FORMAT == T1_58 ? 1 : FORMAT == I4 ? 7 : 127, LOWEST_CODE = FORMAT == I4 ? -8 : -HIGHEST_CODE;

uint row_words(uint cols) { return ceiling(cols, UNIT) * 2 * BITS; }

uint quad_of(uint word, uint quad) { return word << BITS * quad & (0xFFu << 8 - BITS & 0xFFu) * 0x01010101u; }

// The lowest bit of a word's code i.
uint code_offset(uint i) { return 8 * (i % 4) + 8 - BITS * (i / 4 + 1); }

uint placed(int code, uint i) { return (uint(code) & (1u << BITS) - 1) << code_offset(i); }
int code_in(uint word, uint i) { return bitfieldExtract(int(word), int(code_offset(i)), int(BITS)); }
