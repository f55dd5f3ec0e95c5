/* No intrinsics: the compiler maps 128-bit vectors to whatever its baseline target has. */
#define VECTOR_BYTES 16
#include "../generic/vector.h"

#define TIER tk_portable
#define TIER_NAME "portable"
enum { FUSED_DOT = 0, I8_ZERO = 0, TABLE_FROM = 10, DOT_TOKENS = 4, STRIP_ROWS = 3 };
typedef vs vd;

INLINE vf fmadd(vf a, vf b, vf c) { return a * b + c; }
INLINE vf max_f32(vf a, vf b) { return (vf)choose(a > b, (vi)a, (vi)b); }

INLINE vf load_bf16(const void *p) {
    uint16_t h[4];
    memcpy(h, p, sizeof h);
    return (vf)((vu){h[0], h[1], h[2], h[3]} << 16);
}

/* from_half, four at a time. */
INLINE vf load_f16(const void *p) {
    vu high = (vu)load_bf16(p), magnitude = (high & 0x7FFFFFFF) >> 3;
    vu special = (vu)((vi)magnitude >= 0x7C00 << 13) & 0x7F800000;
    return (vf)((vu)((vf)magnitude * 0x1p112f) | special | (high & 0x80000000u));
}

INLINE vf load_i8(const void *p) {
    const int8_t *b = p;
    return to_floats((vi){b[0], b[1], b[2], b[3]});
}

INLINE void store_i8(void *p, vi v) {
    for (int i = 0; i < LANES; i++) ((int8_t *)p)[i] = (int8_t)v[i];
}

typedef int8_t bytes16 __attribute__((vector_size(16)));

INLINE vi zip_bytes(vi a, vi b, const int high) {
    if (high) return (vi)SHUFFLE(bytes16, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    return (vi)SHUFFLE(bytes16, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}
INLINE vi zip_pairs(vi a, vi b, const int high) {
    return (vi)(high ? SHUFFLE(vs, a, b, 4, 12, 5, 13, 6, 14, 7, 15) : SHUFFLE(vs, a, b, 0, 8, 1, 9, 2, 10, 3, 11));
}

INLINE vd dot_add(vd sum, vi codes, vi x) {
    return sum + low_bytes((vs)codes) * low_bytes((vs)x) + high_bytes((vs)codes) * high_bytes((vs)x);
}

INLINE vi dot_total(vd sum) { return low_words(sum) + high_words(sum); }
INLINE vi dot_i8(vi sum, vi w, vi x) { return sum + dot_total(dot_add((vd){0}, w, x)); }

#include "../generic/tier.h"
