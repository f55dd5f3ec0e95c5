/* Words that hold fields of mixed widths. */
#include "engine.h"

/* A field at a time, so that its shifts stay in registers. Inlined, a constant `word_bytes` makes a word one load. */
static inline void decode(const tk_bitfield *fields, int count, const uint8_t *bytes, int word_bytes, size_t words,
                          int64_t *values) {
    for (int i = 0; i < count; i++) {
        const int above = 64 - fields[i].offset - fields[i].bits, below = 64 - fields[i].bits;
        /* Flipping the sign bit turns two's complement into a code with an offset. */
        const uint64_t sign = (uint64_t)(fields[i].is_signed != 0) << (fields[i].bits - 1), zero = sign + fields[i].zero;
        for (size_t n = 0; n < words; n++) {
            uint64_t word = 0;
            memcpy(&word, bytes + n * word_bytes, word_bytes);
            values[n * count + i] = (int64_t)(((word << above >> below) ^ sign) - zero);
        }
    }
}

EXPORT void tk_decode_bitfields(const tk_bitfield *fields, int count, const void *bytes, int word_bytes, size_t words,
                                int64_t *values) {
    if (word_bytes == 1) decode(fields, count, bytes, 1, words, values);
    else decode(fields, count, bytes, word_bytes, words, values);
}
