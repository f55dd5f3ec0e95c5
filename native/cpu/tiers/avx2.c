#include "x86_256.h"

#define TIER tk_avx2
#define TIER_NAME "avx2"
enum { FUSED_DOT = 0, I8_ZERO = 0, TABLE_FROM = 20 };
typedef vs vd;

INLINE vd dot_add(vd sum, vi codes, vi x) { return sum + (vd)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x); }
INLINE vi dot_total(vd sum) { return (vi)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
INLINE vi dot_pairs(vi sum, vi a, vi b) { return sum + (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

/* maddubs wants one unsigned side, so the weight's sign moves to the input. */
INLINE vi dot_i8(vi sum, vi w, vi x) {
    __m256i flipped = _mm256_sign_epi8((__m256i)x, (__m256i)w);
    return sum + dot_total(dot_add((vd){0}, (vi)_mm256_abs_epi8((__m256i)w), (vi)flipped));
}

#include "../generic/tier.h"
