// The layout of integer weights. It needs the constant FORMAT.
//
// A row is padded with zeros to whole units of 64 codes. Codes are in two's complement. Each byte of a word holds
// 8 / BITS of them, the first in its top bits, and the four bytes hold four neighbours: a quad. So a shift and a mask
// turn a word into the operand of a byte dot product, with every code multiplied by 2^(8 - BITS).
//
// i5 and i6 both take 6 bits. Three words then hold three quads, and in their low bits a fourth, from its top bits
// down. Those three are a bundle; in the other formats a bundle is one word.

const uint UNIT = 64;
const uint BITS = FORMAT == T1_58 ? 2 : FORMAT == I4 ? 4 : FORMAT == I8 ? 8 : 6;
const uint BUNDLE_WORDS = BITS == 6 ? 3 : 1, BUNDLE_CODES = 32 * BUNDLE_WORDS / BITS, BUNDLE_QUADS = BUNDLE_CODES / 4;
const int HIGHEST_CODE = FORMAT == I5 ? 15 : (1 << BITS - 1) - 1;
const int LOWEST_CODE = FORMAT == T1_58 || FORMAT == I8 ? -HIGHEST_CODE : -HIGHEST_CODE - 1;

uint row_words(uint cols) { return ceiling(cols, UNIT) * 2 * BITS; }
uint row_bundles(uint cols) { return ceiling(cols, UNIT) * (UNIT / BUNDLE_CODES); }

// Bundle `at` of an array of words. A bundle of one word is repeated.
#define BUNDLE(array, at) \
  uvec3(array[BUNDLE_WORDS * (at)], array[BUNDLE_WORDS * (at) + BUNDLE_WORDS / 2], array[BUNDLE_WORDS * ((at) + 1) - 1])
#define SET_BUNDLE(array, at, bundle) \
  [[unroll]] for (uint word = 0; word < BUNDLE_WORDS; word++) array[BUNDLE_WORDS * (at) + word] = bundle[word]

uint quad_of(uvec3 bundle, uint quad) {
  const uint top_bits = (0xFFu << 8 - BITS & 0xFFu) * 0x01010101u;
  if (BITS != 6) return bundle.x << BITS * quad & top_bits;
  uvec3 low = (bundle & ~top_bits) << uvec3(6, 4, 2);
  return quad == 3 ? low.x | low.y | low.z : (quad == 0 ? bundle.x : quad == 1 ? bundle.y : bundle.z) & top_bits;
}

// A bundle that holds only code i.
uvec3 placed(int code, uint i) {
  uint bits = uint(code) & (1u << BITS) - 1, byte = 8 * (i % 4), quad = i / 4;
  if (BITS != 6) return uvec3(bits << byte + 8 - BITS * (quad + 1));
  if (quad == 3) return (uvec3(bits) >> uvec3(4, 2, 0) & 3) << byte;
  return uvec3(equal(uvec3(quad), uvec3(0, 1, 2))) * (bits << byte + 2);
}

int code_in(uvec3 bundle, uint i) { return int(quad_of(bundle, i / 4) << 24 - 8 * (i % 4)) >> 32 - BITS; }
