#include "x86_512.h"

#define TIER tk_avx512
#define TIER_NAME "avx512"
enum { FUSED_DOT = 0, I8_ZERO = 0, TABLE_FROM = 24 };
typedef vs vd;

INLINE vd dot_add(vd sum, vi codes, vi x) { return sum + (vd)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x); }
INLINE vi dot_total(vd sum) { return (vi)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }
INLINE vi dot_pairs(vi sum, vi a, vi b) { return sum + (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

/* maddubs wants one unsigned side, so the weight's sign moves to the input. */
INLINE vi dot_i8(vi sum, vi w, vi x) {
    uint64_t negative = _mm512_movepi8_mask((__m512i)w);
    __m512i flipped = _mm512_mask_sub_epi8((__m512i)x, negative, _mm512_setzero_si512(), (__m512i)x);
    return sum + dot_total(dot_add((vd){0}, (vi)_mm512_abs_epi8((__m512i)w), (vi)flipped));
}

#include "../generic/tier.h"
