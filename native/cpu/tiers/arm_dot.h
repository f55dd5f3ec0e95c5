/* Byte dot products on 64-bit Arm. */
#include "arm.h"

/* An SDOT does half the work of a lookup but needs no load, and Arm cores issue more of them. */
enum { FUSED_DOT = 1, I8_ZERO = 0, TABLE_FROM = 0 };
typedef vi vd;

INLINE vd dot_add(vd sum, vi codes, vi x) { return (vd)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)x); }
INLINE vi dot_total(vd sum) { return sum; }
INLINE vi dot_i8(vi sum, vi w, vi x) { return dot_add(sum, w, x); }
