/* `dot` by SMMLA, which multiplies 8 inputs of two tokens and two rows: twice the work of an SDOT. A tile is half a
 * panel by up to 8 tokens. */

enum { TILE_ROWS = 2 * LANES, MOST_PAIRS = 4 }; /* pairs of tokens */

/* Adds the products of x (2, 8) and w (2, 8) to sums (2, 2), which has a row for each token. */
INLINE vi mmla(vi sums, int8x16_t x, int8x16_t w) {
#ifdef TK_EMULATE /* SIMDe 0.7 lacks it */
    int8_t a[16], b[16];
    vst1q_s8(a, x), vst1q_s8(b, w);
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++) sums[i] += a[i / 2 * 8 + k] * b[i % 2 * 8 + k];
    return sums;
#else
    return (vi)vmmlaq_s32((int32x4_t)sums, x, w);
#endif
}

/* Quad `quad` of the 16 inputs from k on, for the four rows whose words are at `words` in a panel's first line. */
INLINE int32x4_t quad_codes(const char *words, size_t k, const int quad, const int format) {
    if (is_split(format)) return (int32x4_t)split_codes(words, k, quad, format);
    const int bits = format_bits(format), quads = 8 / bits;
    return (int32x4_t)((vu)load(words + k * bits * 2 + quad / quads * LINE) >> (quad % quads * bits) &
                       ((1u << bits) - 1) * 0x01010101u);
}

/* Adds the products of the 16 inputs from k on to `sums`, which are by pair of tokens and pair of rows. */
INLINE void mmla_step(vi sums[][TILE_ROWS / 2], const char *words, const int8_t *x, size_t depth, size_t k,
                      const int format, const int pairs) {
    unrolled_for (int quad = 0; quad < 4; quad += 2) {
        int8x16_t rows[TILE_ROWS / 2];
        unrolled_for (int v = 0; v < 2; v++) {
            const int32x4_t first = quad_codes(words + v * VECTOR_BYTES, k, quad, format);
            const int32x4_t second = quad_codes(words + v * VECTOR_BYTES, k, quad + 1, format);
            rows[2 * v] = (int8x16_t)vzip1q_s32(first, second);
            rows[2 * v + 1] = (int8x16_t)vzip2q_s32(first, second);
        }
        unrolled_for (int p = 0; p < pairs; p++) {
            const int8_t *inputs = x + 2 * p * depth + k + 4 * quad;
            const int8x16_t both = vcombine_s8(vld1_s8(inputs), vld1_s8(inputs + depth));
            unrolled_for (int r = 0; r < TILE_ROWS / 2; r++) sums[p][r] = mmla(sums[p][r], both, rows[r]);
        }
    }
}

/* Scales and adds the segments as `dot_block` does, so the bits are the same. */
INLINE void mmla_block(const tk_panels *w, const tk_rounded *x, const tk_tile *tile, int row, int token,
                       const int format, const int pairs) {
    const int half = row % PANEL / LANES; /* its first vector in a line */
    const char *words = (const char *)w->lines + row / PANEL * tk_panel_bytes(w) + half * VECTOR_BYTES;
    const int8_t *codes = x->codes + (size_t)token * x->depth;
    vf y[2 * MOST_PAIRS][2] = {{{0}}};
    for (int k = 0, segment = 0; k < x->depth; segment++) {
        const char *scales = tk_panel_scales(w, row / PANEL, k);
        vi sums[MOST_PAIRS][TILE_ROWS / 2] = {{{0}}};
        for (const int end = min_int(k + x->segment, x->depth); k < end; k += 16) {
            prefetch_stream(words + (size_t)k * format_bits(format) * 2, 0);
            mmla_step(sums, words, codes, x->depth, k, format, pairs);
        }
        unrolled_for (int v = 0; v < 2; v++) {
            const vf scale = load_scales(scales, half + v, w->scale_format);
            unrolled_for (int t = 0; t < 2 * pairs; t++) {
                const size_t own = (size_t)(token + t) * x->segments + segment;
                const vi low = sums[t / 2][2 * v], high = sums[t / 2][2 * v + 1];
                const vi sum = {low[t % 2 * 2], low[t % 2 * 2 + 1], high[t % 2 * 2], high[t % 2 * 2 + 1]};
                y[t][v] = fmadd(to_floats(sum - code_offset(format) * x->sums[own]), scale * x->scales[own], y[t][v]);
            }
        }
    }
    for (int v = 0; v < 2 && row < w->rows; v++, row += LANES) {
        const vf bias = tile->bias ? load_some(tile->bias + row, w->rows - row) : (vf){0};
        for (int t = 0; t < 2 * pairs; t++)
            store_some(tile->y + (size_t)(token + t) * w->rows + row, y[t][v] + bias, w->rows - row);
    }
}

/* Four tokens or more go by tiles, and the rest by `dot`, while the panel is in L1. */
INLINE void mmla_tile(const tk_panels *w, const tk_rounded *x, const tk_tile *tile, const int format) {
    tk_tile rest = *tile;
    rest.first_token = tile->end_token - (tile->end_token - tile->first_token) % 4;
    for (; rest.first_row < tile->end_row; rest.first_row += PANEL) {
        rest.end_row = min_int(rest.first_row + PANEL, tile->end_row);
        for (int row = rest.first_row; row < rest.end_row; row += TILE_ROWS) {
            int t = tile->first_token;
            for (; t + 2 * MOST_PAIRS <= rest.first_token; t += 2 * MOST_PAIRS)
                mmla_block(w, x, tile, row, t, format, MOST_PAIRS);
            if (t < rest.first_token) mmla_block(w, x, tile, row, t, format, 2);
        }
        dot(w, x, &rest);
    }
}

static void dot_by_tiles(const tk_panels *w, const tk_rounded *x, const tk_tile *tile) {
    if (tile->end_token - tile->first_token < 4) dot(w, x, tile);
    else if (w->format == TK_TRITS) mmla_tile(w, x, tile, TK_TRITS);
    else if (w->format == TK_I4) mmla_tile(w, x, tile, TK_I4);
    else if (w->format == TK_I5) mmla_tile(w, x, tile, TK_I5);
    else if (w->format == TK_I6) mmla_tile(w, x, tile, TK_I6);
    else mmla_tile(w, x, tile, TK_I8);
}
