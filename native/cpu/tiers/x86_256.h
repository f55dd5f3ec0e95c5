/* Float primitives on 256 bits: AVX2, FMA and F16C. */
#include "x86.h"
#define VECTOR_BYTES 32
#include "../generic/vector.h"

enum { DOT_TOKENS = 4, STRIP_ROWS = 6 };

INLINE vf fmadd(vf a, vf b, vf c) { return (vf)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
INLINE vf max_f32(vf a, vf b) { return (vf)_mm256_max_ps((__m256)a, (__m256)b); }
INLINE vf load_f16(const void *p) { return (vf)_mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vf load_bf16(const void *p) { return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16); }
INLINE vf load_i8(const void *p) { return to_floats((vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p))); }

INLINE void store_i8(void *p, vi v) {
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    __m128i bytes = _mm_packs_epi16(words, words);
    memcpy(p, &bytes, 8);
}

INLINE vi zip_bytes(vi a, vi b, const int high) {
    return (vi)(high ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
}
INLINE vi zip_pairs(vi a, vi b, const int high) {
    return (vi)(high ? _mm256_unpackhi_epi16((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi16((__m256i)a, (__m256i)b));
}
