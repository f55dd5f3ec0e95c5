/* Small arithmetic that every file shares. */
#ifndef TK_SCALAR_H
#define TK_SCALAR_H
#include <math.h>
#include <string.h>

#include "tk.h"

/* BitNet's floor on a token's largest magnitude; it makes zero inputs give zero outputs. */
#define SMALLEST_PEAK 1e-5f

static inline int min_int(int a, int b) { return a < b ? a : b; }
static inline int max_int(int a, int b) { return a > b ? a : b; }
static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t b) { return (a + b - 1) / b * b; }

static inline int is_split(int format) { return format == TK_I5 || format == TK_I6; }

static inline int format_bits(int format) {
    if (is_split(format)) return format == TK_I5 ? 5 : 6;
    return format == TK_F32 ? 32 : format >= TK_TRITS ? 2 : format == TK_I4 ? 4 : format == TK_I8 ? 8 : 16;
}

/* Only for formats of whole bytes. */
static inline int format_bytes(int format) { return format_bits(format) / 8; }

static inline void copy_floats(float *to, const float *from, size_t count) { memcpy(to, from, count * sizeof(float)); }
static inline float *zero_floats(float *to, size_t count) { return memset(to, 0, count * sizeof(float)); }

static inline void scale_floats(float *y, const float *x, int n, float factor) {
    for (int i = 0; i < n; i++) y[i] = x[i] * factor;
}

static inline float dot_product(const float *a, const float *b, int n) {
    double sum = 0;
    for (int i = 0; i < n; i++) sum += (double)a[i] * b[i];
    return (float)sum;
}

static inline uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

/* Integers that order as the floats do, and give NaN a place too. */
static inline int32_t rank_of(float x) { return (int32_t)(bits_of(x) ^ (uint32_t)((int32_t)bits_of(x) >> 31) >> 1); }

/* f16 to f32: shifts the bits, and corrects the exponent's bias by multiplying. */
static inline float from_half(uint16_t h) {
    uint32_t magnitude = (uint32_t)(h & 0x7FFF) << 13;
    uint32_t bits = bits_of(float_of(magnitude) * 0x1p112f);
    if (magnitude >= 0x7C00u << 13) bits |= 0x7F800000u; /* infinity or NaN */
    return float_of(bits | (uint32_t)(h & 0x8000) << 16);
}

/* Rounds to nearest even. Overflow saturates, so that one large value does not spread NaN. */
static inline uint16_t to_half(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000, bits = bits_of(x) & 0x7FFFFFFF;
    if (bits >= bits_of(65504.0f)) return (uint16_t)(sign | (bits > 0x7F800000u ? 0x7E00 : 0x7BFF));
    /* A denormal f16 is a multiple of 2^-24, as is every f32 from 0.5 to 1. */
    if (bits < bits_of(0x1p-14f)) return (uint16_t)(sign | (bits_of(float_of(bits) + 0.5f) - bits_of(0.5f)));
    return (uint16_t)(sign | (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13);
}

/* Element i of an array of floats, which need not be aligned. */
static inline float float_at(const void *array, size_t i, int format) {
    if (format == TK_F32) {
        float x;
        memcpy(&x, (const char *)array + 4 * i, 4);
        return x;
    }
    uint16_t h;
    memcpy(&h, (const char *)array + 2 * i, 2);
    return format == TK_F16 ? from_half(h) : float_of((uint32_t)h << 16);
}

/* Rounds to nearest even. */
static inline void set_float(void *array, size_t i, int format, float x) {
    uint32_t bits = bits_of(x);
    uint16_t h = format == TK_F16 ? to_half(x) : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    if (format == TK_F32) memcpy((char *)array + 4 * i, &x, 4);
    else memcpy((char *)array + 2 * i, &h, 2);
}

/* The largest magnitude in x, or `least`; NaN if x holds one. Magnitudes order as their bits do. */
static inline float peak_of(const float *x, int n, float least) {
    uint32_t peak = bits_of(least);
    for (int i = 0; i < n; i++) {
        uint32_t magnitude = bits_of(x[i]) & 0x7FFFFFFF;
        peak = magnitude > peak ? magnitude : peak;
    }
    return float_of(peak);
}

/* The factor that takes x to -127..127. */
static inline float int8_factor(const float *x, int n) { return 127.0f / peak_of(x, n, SMALLEST_PEAK); }

/* Adding 1.5 * 2^23 rounds to nearest even and leaves the integer in the low bits. */
#define ROUNDER 12582912.0f
static inline int8_t to_int8(float x) { return (int8_t)bits_of(x + ROUNDER); }

/* What a panel adds to a weight's integer value. */
static inline int code_offset(int format) {
    return format == TK_TRITS ? 1 : format == TK_I4 || is_split(format) ? 1 << (format_bits(format) - 1) : 0;
}

/* The range of a weight's integer value. */
static inline int highest_value(int format) { return (1 << (format_bits(format) - 1)) - 1; }
static inline int lowest_value(int format) { return format == TK_I8 ? -127 : -code_offset(format); }

#endif
