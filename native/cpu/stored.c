/* Matrices as a model file stores them: reading rows, and repacking into panels. */
#ifndef _WIN32
#include <errno.h>
#include <unistd.h>
#endif

#include "engine.h"

#include "system.h"

/* The five trits of each base-3 byte as 2-bit codes, first trit lowest. */
#define SPREAD(b) ((b) % 3 | (b) / 3 % 3 << 2 | (b) / 9 % 3 << 4 | (b) / 27 % 3 << 6 | (b) / 81 % 3 << 8)
#define SPREAD4(b) SPREAD(b), SPREAD(b + 1), SPREAD(b + 2), SPREAD(b + 3)
#define SPREAD16(b) SPREAD4(b), SPREAD4(b + 4), SPREAD4(b + 8), SPREAD4(b + 12)
#define SPREAD64(b) SPREAD16(b), SPREAD16(b + 16), SPREAD16(b + 32), SPREAD16(b + 48)
static const uint16_t spread[256] = {SPREAD64(0), SPREAD64(64), SPREAD64(128), SPREAD64(192)};

static const tk_bitfield nibbles[] = {{0, 4, 0, 0}, {4, 4, 0, 0}};

void tk_read_row(tk_engine *engine, const tk_matrix *m, int row, void *to) {
#ifndef _WIN32 /* which has no pread */
    for (int64_t done = 0; m->fd >= 0 && done < m->row_bytes;) {
        ssize_t got = pread(m->fd, (char *)to + done, m->row_bytes - done, m->offset + row * m->row_bytes + done);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) {
            atomic_store(&engine->status, TK_READ_FAILED);
            return;
        }
        done += got;
    }
    if (m->fd >= 0) return;
#endif
    memcpy(to, (const char *)m->data + row * m->row_bytes, m->row_bytes);
}

void tk_release_slab(const tk_op *op, int first_row, int rows) {
    const tk_matrix *m = op->matrix;
    if (op->block && m->fd >= 0) release_mapped((const char *)m->data + first_row * m->row_bytes, rows * m->row_bytes);
}

/* Whether a matrix with scales holds floats, and not codes. */
static int is_latent(const tk_matrix *m) { return m->format != m->code_format; }

/* The codes of `count` inputs from k on, one to a byte, as a panel has them. 16 divides k, and count is at most 16. */
static void decode_codes(const tk_tier *tier, const tk_matrix *m, const uint8_t *bytes, int k, int count, float scale,
                         uint8_t *codes) {
    if (is_latent(m)) {
        float latents[PANEL];
        for (int i = 0; i < count; i++) latents[i] = float_at(bytes, k + i, m->format);
        tier->encode(codes, latents, count, scale, m->code_format);
    } else if (m->format == TK_TRITS) {
        for (int i = 0, at = k; i < count; i++, at++) codes[i] = spread[bytes[at / 5]] >> at % 5 * 2 & 3;
    } else if (m->format == TK_I4) {
        int64_t values[PANEL];
        tk_decode_bitfields(nibbles, 2, bytes + k / 2, 1, ceil_div(count, 2), values);
        for (int i = 0; i < count; i++) codes[i] = (uint8_t)values[i];
    } else if (is_split(m->format)) {
        for (int i = 0; i < count; i += 4) {
            const uint32_t quad = split_quad_at(bytes, 4, k + i, m->format);
            memcpy(codes + i, &quad, 4);
        }
    } else {
        memcpy(codes, bytes + k, count);
    }
}

void tk_decode_row(const tk_tier *tier, const tk_matrix *m, int row, const uint8_t *bytes, float *to) {
    if (!m->scales) {
        for (int k = 0; k < m->cols; k++) to[k] = float_at(bytes, k, m->format);
        return;
    }
    for (int k = 0; k < m->cols; k += PANEL) {
        const float scale = tk_scale_at(m, row, k / m->group);
        const int count = min_int(PANEL, m->cols - k);
        uint8_t codes[PANEL];
        decode_codes(tier, m, bytes, k, count, scale, codes);
        for (int i = 0; i < count; i++) to[k + i] = ((int8_t)codes[i] - code_offset(m->code_format)) * scale;
    }
}

/* 16 base-3 bytes make 80 trits: five words, PANEL apart, with input i in bits 2i. */
static inline void spread_trits(uint32_t *words, const uint8_t *bytes) {
    uint64_t q[4]; /* 20 trits each */
    for (int i = 0; i < 4; i++) {
        const uint8_t *b = bytes + 4 * i;
        const uint64_t codes[4] = {spread[b[0]], spread[b[1]], spread[b[2]], spread[b[3]]};
        q[i] = codes[0] | codes[1] << 10 | codes[2] << 20 | codes[3] << 30;
    }
    words[0 * PANEL] = (uint32_t)q[0];
    words[1 * PANEL] = (uint32_t)(q[0] >> 32 | q[1] << 8);
    words[2 * PANEL] = (uint32_t)(q[1] >> 24 | q[2] << 16);
    words[3 * PANEL] = (uint32_t)(q[2] >> 16 | q[3] << 24);
    words[4 * PANEL] = (uint32_t)(q[3] >> 8);
}

/* Writes one row's words, PANEL apart, with its inputs in their stored order. Inputs past the
 * last column meet zeros, so their codes may be any valid ones. */
static void place_row(uint32_t *words, int count, const tk_matrix *m, const uint8_t *bytes) {
    int64_t left = m->row_bytes;
    if (m->format != TK_TRITS) {
        for (; left >= 4; left -= 4, bytes += 4, words += PANEL) memcpy(words, bytes, 4);
        if (left) memcpy(words, bytes, left);
        return;
    }
    for (; left >= 16 && count >= 5; left -= 16, bytes += 16, count -= 5, words += 5 * PANEL)
        spread_trits(words, bytes);
    uint8_t tail[16] = {0};
    uint32_t last[5 * PANEL];
    memcpy(tail, bytes, left < 16 ? left : 16);
    spread_trits(last, tail);
    for (int i = 0; i < count; i++) words[i * PANEL] = last[i * PANEL];
}

/* Swaps the bits under `mask` with those `distance` above them. */
static inline uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    uint32_t differ = (word ^ word >> distance) & mask;
    return word ^ differ ^ differ << distance;
}

void tk_pack_scales(const tk_matrix *m, const tk_panels *to, int panel) {
    char *scales = tk_panel_scales(to, panel, 0);
    for (int group = 0, groups = ceil_div(m->cols, m->group); group < groups; group++) {
        for (int r = 0, row = panel * PANEL; r < PANEL; r++, row++)
            set_float(scales, group * PANEL + r, to->scale_format, row < m->rows ? tk_scale_at(m, row, group) : 0);
    }
}

void tk_pack_codes(const tk_matrix *m, uint32_t *words, size_t count, int panel) {
    for (int r = 0; r < min_int(PANEL, m->rows - panel * PANEL); r++)
        place_row(words + r, (int)(count / PANEL), m, (const uint8_t *)m->data + (panel * PANEL + r) * m->row_bytes);
    /* Input 4q + j moves to field q of byte j. */
    if (m->format == TK_TRITS)
        for (size_t i = 0; i < count; i++) words[i] = swap_bits(swap_bits(words[i], 0x00CC00CC, 6), 0x0000F0F0, 12);
    if (m->format == TK_I4)
        for (size_t i = 0; i < count; i++) words[i] = swap_bits(swap_bits(words[i], 0x0000FF00, 8), 0x00F000F0, 4);
}

typedef struct {
    const tk_tier *tier;
    const tk_matrix *from;
    const tk_panels *to;
} pack_job;

static void pack_panels(const void *context, int first, int end, int thread) {
    const pack_job *j = context;
    const size_t bytes = tk_panel_bytes(j->to);
    for (int panel = first; panel < end; panel++) {
        uint32_t *words = memset((char *)j->to->lines + panel * bytes, 0, bytes);
        tk_pack_scales(j->from, j->to, panel);
        if (is_latent(j->from)) tk_pack_latents(j->tier, j->from, j->to, panel);
        else tk_pack_codes(j->from, words, bytes / sizeof *words, panel);
    }
}

EXPORT void tk_pack(tk_engine *engine, const tk_matrix *from, const tk_panels *to) {
    const pack_job j = {engine->tier, from, to};
    tk_share_out(engine, ceil_div(from->rows, PANEL), (size_t)from->cols * PANEL / 2, pack_panels, &j);
}
