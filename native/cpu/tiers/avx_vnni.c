#include "x86_256.h"

#define TIER tk_avx_vnni
#define TIER_NAME "avx-vnni"
/* A lookup covers twice the inputs of a 256-bit dpbusd, so full tiles still go by table. */
enum { FUSED_DOT = 1, I8_ZERO = 128, TABLE_FROM = 28 };
typedef vi vd;

#ifdef TK_EMULATE
#define _mm256_dpbusd_avx_epi32 _mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
#endif

INLINE vd dot_add(vd sum, vi codes, vi x) {
    return (vd)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)x);
}
INLINE vi dot_total(vd sum) { return sum; }
INLINE vi dot_pairs(vi sum, vi a, vi b) { return (vi)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b); }
INLINE vi dot_i8(vi sum, vi w, vi x) { return dot_add(sum, (vi)((vu)w ^ 0x80808080u), x); }

#include "../generic/tier.h"
