/* Byte dot products on 512 bits. */
#include "x86_512.h"

/* Two dpbusd do the work of a lookup, without its index loads and its traffic to L2. */
enum { FUSED_DOT = 1, I8_ZERO = 128, TABLE_FROM = 0 };
typedef vi vd;

INLINE vd dot_add(vd sum, vi codes, vi x) { return (vd)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x); }
INLINE vi dot_total(vd sum) { return sum; }
INLINE vi dot_pairs(vi sum, vi a, vi b) { return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
INLINE vi dot_i8(vi sum, vi w, vi x) { return dot_add(sum, (vi)((vu)w ^ 0x80808080u), x); }
