#include "arm.h"

#define TIER tk_neon
#define TIER_NAME "neon"
enum { FUSED_DOT = 0, I8_ZERO = 0, TABLE_FROM = 10 };
typedef vs vd;

INLINE vd dot_add(vd sum, vi codes, vi x) {
    int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;
    return sum + (vd)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_s8(vget_high_s8(a), vget_high_s8(b)));
}

INLINE vi dot_total(vd sum) { return (vi)vpaddlq_s16((int16x8_t)sum); }
INLINE vi dot_i8(vi sum, vi w, vi x) { return sum + dot_total(dot_add((vd){0}, w, x)); }

#include "../generic/tier.h"
