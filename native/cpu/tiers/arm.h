/* Float primitives of 64-bit Arm; with TK_EMULATE, through SIMDe's portable versions. */
#ifdef TK_EMULATE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon.h>
#else
#include <arm_neon.h>
#endif
#define VECTOR_BYTES 16
#include "../generic/vector.h"

enum { DOT_TOKENS = 4, STRIP_ROWS = 6 };

INLINE uint16x4_t load_halves(const void *p) {
    uint16x4_t halves;
    memcpy(&halves, p, sizeof halves);
    return halves;
}

INLINE vf fmadd(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf max_f32(vf a, vf b) { return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vf load_f16(const void *p) { return (vf)vcvt_f32_f16(vreinterpret_f16_u16(load_halves(p))); }
INLINE vf load_bf16(const void *p) { return (vf)((vu)vmovl_u16(load_halves(p)) << 16); }

INLINE vf load_i8(const void *p) {
    int8x8_t bytes = vdup_n_s8(0);
    memcpy(&bytes, p, 4);
    return to_floats((vi)vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

INLINE void store_i8(void *p, vi v) {
    int16x4_t words = vmovn_s32((int32x4_t)v);
    int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
    memcpy(p, &bytes, 4);
}

INLINE vi zip_bytes(vi a, vi b, const int high) {
    return (vi)(high ? vzip2q_s8((int8x16_t)a, (int8x16_t)b) : vzip1q_s8((int8x16_t)a, (int8x16_t)b));
}
INLINE vi zip_pairs(vi a, vi b, const int high) {
    return (vi)(high ? vzip2q_s16((int16x8_t)a, (int16x8_t)b) : vzip1q_s16((int16x8_t)a, (int16x8_t)b));
}
