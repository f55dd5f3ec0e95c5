/* Float primitives on 512 bits: AVX-512 F and BW. */
#include "x86.h"
#define VECTOR_BYTES 64
#include "../generic/vector.h"

enum { DOT_TOKENS = 8, STRIP_ROWS = 12 };

typedef int8_t bytes16 __attribute__((vector_size(16)));

INLINE vf fmadd(vf a, vf b, vf c) { return (vf)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE vf max_f32(vf a, vf b) { return (vf)_mm512_max_ps((__m512)a, (__m512)b); }

#ifdef TK_EMULATE /* SIMDe 0.7 lacks these conversions */
#define EACH_LANE(value) \
    vf result; \
    for (int i = 0; i < LANES; i++) result[i] = value; \
    return result
INLINE vf load_f16(const void *p) { EACH_LANE(float_at(p, i, TK_F16)); }
INLINE vf load_bf16(const void *p) { EACH_LANE(float_at(p, i, TK_BF16)); }
INLINE vf load_i8(const void *p) { EACH_LANE(((const int8_t *)p)[i]); }
#else
INLINE vf load_f16(const void *p) { return (vf)_mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vf load_bf16(const void *p) { return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16); }
INLINE vf load_i8(const void *p) { return to_floats((vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(p))); }
#endif

INLINE void store_i8(void *p, vi v) {
    bytes16 bytes = __builtin_convertvector(v, bytes16);
    memcpy(p, &bytes, sizeof bytes);
}

INLINE vi zip_bytes(vi a, vi b, const int high) {
    return (vi)(high ? _mm512_unpackhi_epi8((__m512i)a, (__m512i)b) : _mm512_unpacklo_epi8((__m512i)a, (__m512i)b));
}
INLINE vi zip_pairs(vi a, vi b, const int high) {
    return (vi)(high ? _mm512_unpackhi_epi16((__m512i)a, (__m512i)b) : _mm512_unpacklo_epi16((__m512i)a, (__m512i)b));
}
