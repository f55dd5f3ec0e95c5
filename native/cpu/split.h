/* Where the split formats keep a quad of codes. tk_panels describes the layout. */
#ifndef TK_SPLIT_H
#define TK_SPLIT_H
#include "scalar.h"

#define LOW_NIBBLES 0x0F0F0F0Fu

/* Some bits of each byte of a word. */
typedef struct {
    size_t word; /* its number in the row */
    int shift;
    uint32_t mask; /* after the shift */
} tk_field;

/* The low nibbles of quad `quad`, from 0 to 3, of the 16 inputs from k on. */
static inline tk_field low_field(size_t k, int quad, int format) {
    return (tk_field){k / TK_BUNDLE * format_bits(format) + k / 16 % 2 * 2 + quad / 2, quad % 2 * 4, LOW_NIBBLES};
}

/* Their upper bits. */
static inline tk_field upper_field(size_t k, int quad, int format) {
    const size_t first = k / TK_BUNDLE * format_bits(format) + 4, half = k / 16 % 2;
    if (format == TK_I5) return (tk_field){first, (int)half * 4 + quad, 0x01010101};
    return (tk_field){first + half, 2 * quad, 0x03030303};
}

/* The four codes from input k on, a byte each. The row's words are `stride` bytes apart, and need not be aligned. */
static inline uint32_t split_quad_at(const void *row, size_t stride, size_t k, int format) {
    const tk_field low = low_field(k, k / 4 % 4, format), upper = upper_field(k, k / 4 % 4, format);
    uint32_t words[2];
    memcpy(&words[0], (const char *)row + low.word * stride, 4);
    memcpy(&words[1], (const char *)row + upper.word * stride, 4);
    return (words[0] >> low.shift & low.mask) | (words[1] >> upper.shift & upper.mask) << 4;
}

static inline void set_field(void *row, size_t stride, tk_field field, uint32_t bits) {
    uint32_t *word = (uint32_t *)((char *)row + field.word * stride);
    *word = (*word & ~(field.mask << field.shift)) | (bits & field.mask) << field.shift;
}

/* Sets the four codes from input k on, and returns how many that changes. */
static inline int replace_split_quad(void *row, size_t stride, size_t k, int format, uint32_t codes) {
    const uint32_t differ = codes ^ split_quad_at(row, stride, k, format);
    if (!differ) return 0;
    set_field(row, stride, low_field(k, k / 4 % 4, format), codes);
    set_field(row, stride, upper_field(k, k / 4 % 4, format), codes >> 4);
    return __builtin_popcount((differ + 0x7F7F7F7F) & 0x80808080); /* a byte's top bit is set unless it was 0 */
}

#endif
