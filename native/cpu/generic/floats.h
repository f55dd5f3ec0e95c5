/* Products on float inputs. */

enum { DENSE_TOKENS = 3 * ABREAST };

/* Dot products of up to DENSE_ROWS stored rows with `tokens` tokens. */
INLINE void dense_block(const tk_matrix *w, const float *x, const tk_tile *tile, int row, int token, const int format,
                        const int tokens) {
    const int cols = w->cols, size = format_bits(format) / 8;
    const char *rows[DENSE_ROWS];
    vf sums[DENSE_ROWS][DENSE_TOKENS];
    unrolled_for (int r = 0; r < DENSE_ROWS; r++) {
        rows[r] = (const char *)w->data + min_int(row + r, tile->end_row - 1) * w->row_bytes;
        unrolled_for (int t = 0; t < tokens; t++) sums[r][t] = (vf){0};
    }
    x += (size_t)token * cols;

/* One vector of inputs from k on. Of a last, partial one, `left` exist. */
#define DENSE_STEP(left) \
    do { \
        vf inputs[DENSE_TOKENS]; \
        unrolled_for (int t = 0; t < tokens; t++) inputs[t] = load_some(x + (size_t)t * cols + k, left); \
        unrolled_for (int r = 0; r < DENSE_ROWS; r++) { \
            vf weights = load_some_as(rows[r] + k * size, left, format); \
            unrolled_for (int t = 0; t < tokens; t++) sums[r][t] = fmadd(weights, inputs[t], sums[r][t]); \
        } \
    } while (0)

    const int has_next = row + DENSE_ROWS < w->rows; /* a prefetch from a page that was never touched is slow */
    size_t k = 0;
    for (; k + LANES <= (size_t)cols; k += LANES) {
        if (tokens == 1 && has_next) prefetch(rows[0], DENSE_ROWS * (w->row_bytes + k * size));
        DENSE_STEP(LANES);
    }
    if (k < (size_t)cols) DENSE_STEP(cols - (int)k);

    unrolled_for (int r = 0; r < DENSE_ROWS; r++) {
        if (row + r >= tile->end_row) break;
        float bias = tile->bias ? tile->bias[row + r] : 0;
        unrolled_for (int t = 0; t < tokens; t++)
            tile->y[(size_t)(token + t) * w->rows + row + r] = sum_lanes(sums[r][t]) + bias;
    }
}

INLINE void dense_tile(const tk_matrix *w, const float *x, const tk_tile *tile, const int format) {
    for (int t = tile->first_token, tokens; t < tile->end_token; t += tokens) {
        tokens = tile->end_token - t >= DENSE_TOKENS ? DENSE_TOKENS : min_int(3, tile->end_token - t);
        for (int row = tile->first_row; row < tile->end_row; row += DENSE_ROWS) {
            if (tokens == DENSE_TOKENS) dense_block(w, x, tile, row, t, format, DENSE_TOKENS);
            else if (tokens == 3) dense_block(w, x, tile, row, t, format, 3);
            else if (tokens == 2) dense_block(w, x, tile, row, t, format, 2);
            else dense_block(w, x, tile, row, t, format, 1);
        }
    }
}

static void dense(const tk_matrix *w, const float *x, const tk_tile *tile) {
    if (w->format == TK_F32) dense_tile(w, x, tile, TK_F32);
    else if (w->format == TK_F16) dense_tile(w, x, tile, TK_F16);
    else dense_tile(w, x, tile, TK_BF16);
}

/* Where vector v of a tile's row is, in elements, if its strips are `apart`. */
INLINE size_t across_strips(int v, size_t apart) { return v / PER_LINE * apart + v % PER_LINE * LANES; }

/* `rows` rows from `first` on, of `strips` strips from `strip` on. Their sums stay in registers for the whole depth. */
INLINE void strip_block(const tk_strip *job, int strip, int first, const int format, const int strips, const int rows,
                        const size_t a_stride) {
    const int size = format_bits(format) / 8, across = strips * PER_LINE;
    const size_t a_step = job->a.step, b_apart = job->b_apart, c_stride = job->c.stride, c_apart = job->c_apart;
    const float *a = job->a.at + first * a_stride;
    const char *b = (const char *)job->b + strip * b_apart * size;
    float *c = job->c.at + strip * c_apart + first * c_stride;
    vf sums[STRIP_ROWS][WIDEST];
    unrolled_for (int r = 0; r < rows; r++)
        unrolled_for (int v = 0; v < across; v++)
            sums[r][v] = job->accumulate ? load_f32(c + r * c_stride + across_strips(v, c_apart)) : (vf){0};

    twice_unrolled_for (int k = job->depth; k; k--, a += a_step, b += PANEL * size) {
        vf columns[WIDEST];
        unrolled_for (int s = 0; s < strips; s++) prefetch(b + s * b_apart * size, AHEAD);
        unrolled_for (int v = 0; v < across; v++) columns[v] = load_as(b + across_strips(v, b_apart) * size, format);
        unrolled_for (int r = 0; r < rows; r++) {
            vf factor = splat(a[r * a_stride]);
            unrolled_for (int v = 0; v < across; v++) sums[r][v] = fmadd(factor, columns[v], sums[r][v]);
        }
    }
    unrolled_for (int r = 0; r < rows; r++)
        unrolled_for (int v = 0; v < across; v++) store(c + r * c_stride + across_strips(v, c_apart), (vi)sums[r][v]);
}

INLINE void strip_rows(const tk_strip *job, int s, const int format, const int strips, const size_t a_stride) {
    int r = 0;
    for (; r + STRIP_ROWS <= job->rows; r += STRIP_ROWS) strip_block(job, s, r, format, strips, STRIP_ROWS, a_stride);
    if (STRIP_ROWS > 4)
        for (; r + 4 <= job->rows; r += 4) strip_block(job, s, r, format, strips, min_int(4, STRIP_ROWS), a_stride);
    if (job->rows - r == 3) strip_block(job, s, r, format, strips, 3, a_stride);
    if (job->rows - r == 2) strip_block(job, s, r, format, strips, 2, a_stride);
    if (job->rows - r == 1) strip_block(job, s, r, format, strips, 1, a_stride);
}

INLINE void strip_as(const tk_strip *job, const int format, const size_t a_stride) {
    int s = 0;
    for (; ABREAST > 1 && s + ABREAST <= job->strips; s += ABREAST) strip_rows(job, s, format, ABREAST, a_stride);
    for (; s < job->strips; s++) strip_rows(job, s, format, 1, a_stride);
}

static void strip(const tk_strip *job) {
    if (job->b_format == TK_F32 && job->a.stride == 1) strip_as(job, TK_F32, 1);
    else if (job->b_format == TK_F32) strip_as(job, TK_F32, job->a.stride);
    else if (job->b_format == TK_F16) strip_as(job, TK_F16, job->a.stride);
    else strip_as(job, TK_I8, job->a.stride);
}

/* Input i of a word is in byte i % 4, at bit i / 4 * bits; see tk_panels. */
INLINE void unpack_as(float *to, const tk_panels *w, int panel, int first, int end, const int format) {
    const int bits = format_bits(format), quads = 8 / bits;
    const char *line = (const char *)w->lines + panel * tk_panel_bytes(w) + (size_t)first * bits * 2;
    for (int k = first; k < end;) {
        const char *scales = tk_panel_scales(w, panel, k);
        vf scale[PER_LINE];
        unrolled_for (int v = 0; v < PER_LINE; v++) scale[v] = load_scales(scales, v, w->scale_format);
        for (int stop = min_int(end, (k / w->group + 1) * w->group); k < stop; k += 4 * quads) {
            prefetch(line, AHEAD);
            unrolled_for (int v = 0; v < PER_LINE; v++) {
                vu words = (vu)load(line + v * VECTOR_BYTES);
                unrolled_for (int i = 0; i < 4 * quads; i++) {
                    int shift = i % 4 * 8 + i / 4 * bits;
                    vi value = format == TK_I8 ? (vi)(words << (24 - shift)) >> 24
                                               : (vi)(words >> shift & ((1u << bits) - 1)) - code_offset(format);
                    store(to + i * PANEL + v * LANES, (vi)(to_floats(value) * scale[v]));
                }
            }
            line += LINE;
            to += 4 * quads * PANEL;
        }
    }
}

INLINE void unpack_split(float *to, const tk_panels *w, int panel, int first, int end, const int format) {
    const char *lines = (const char *)w->lines + panel * tk_panel_bytes(w);
    for (int k = first; k < end; k += 16, to += 16 * PANEL) {
        const char *scales = tk_panel_scales(w, panel, k);
        unrolled_for (int v = 0; v < PER_LINE; v++) {
            const vf scale = load_scales(scales, v, w->scale_format);
            unrolled_for (int quad = 0; quad < 4; quad++) {
                const vi codes = split_codes(lines + v * VECTOR_BYTES, k, quad, format);
                unrolled_for (int j = 0; j < 4; j++) {
                    const vi value = (codes >> 8 * j & 255) - code_offset(format);
                    store(to + (4 * quad + j) * PANEL + v * LANES, (vi)(to_floats(value) * scale));
                }
            }
        }
    }
}

static void unpack(float *to, const tk_panels *w, int panel, int first, int end) {
    if (w->format == TK_TRITS) unpack_as(to, w, panel, first, end, TK_TRITS);
    else if (w->format == TK_I4) unpack_as(to, w, panel, first, end, TK_I4);
    else if (w->format == TK_I5) unpack_split(to, w, panel, first, end, TK_I5);
    else if (w->format == TK_I6) unpack_split(to, w, panel, first, end, TK_I6);
    else unpack_as(to, w, panel, first, end, TK_I8);
}

/* Here a lane is an input, not a row: each takes its own bits of the row's word. */
INLINE void unpack_rows_as(float *to, const tk_panels *w, int col, int first, int end, const int format) {
    const int bits = format_bits(format), per_word = 32 / bits;
    for (int panel = first; panel < end; panel++) {
        const char *lines = (const char *)w->lines + panel * tk_panel_bytes(w);
        const uint32_t *words = (const uint32_t *)lines + col / per_word * PANEL;
        const char *stored = tk_panel_scales(w, panel, col);
        float scales[PANEL];
        prefetch(words, 8 * tk_panel_bytes(w));
        unrolled_for (int v = 0; v < PER_LINE; v++)
            store(scales + v * LANES, (vi)load_scales(stored, v, w->scale_format));
        for (int r = 0; r < PANEL; r++, to += PANEL) {
            unrolled_for (int v = 0; v < PER_LINE; v++) {
                vu input = ((vu)lane_numbers() + v * LANES) % per_word, shifts = input % 4 * 8 + input / 4 * bits, word;
                unrolled_for (int i = 0; i < LANES; i++) word[i] = words[(v * LANES + i) / per_word * PANEL + r];
                vi value = format == TK_I8 ? (vi)(word << (24 - shifts)) >> 24
                                           : (vi)(word >> shifts & ((1u << bits) - 1)) - code_offset(format);
                store(to + v * LANES, (vi)(to_floats(value) * scales[r]));
            }
        }
    }
}

/* The transpose of what `unpack` gives for 16 inputs. */
static void unpack_split_rows(float *to, const tk_panels *w, int col, int first, int end) {
    for (int panel = first; panel < end; panel++, to += PANEL * PANEL) {
        float by_input[PANEL * PANEL];
        unpack(by_input, w, panel, col, col + PANEL);
        unrolled_for (int k = 0; k < PANEL; k += 4) {
            unrolled_for (int r = 0; r < PANEL; r += 4) {
                v4 square[4];
                unrolled_for (int i = 0; i < 4; i++) memcpy(&square[i], by_input + (k + i) * PANEL + r, sizeof(v4));
                store_transposed(to + r * PANEL + k, PANEL, square);
            }
        }
    }
}

static void unpack_rows(float *to, const tk_panels *w, int col, int first, int end) {
    if (w->format == TK_TRITS) unpack_rows_as(to, w, col, first, end, TK_TRITS);
    else if (w->format == TK_I4) unpack_rows_as(to, w, col, first, end, TK_I4);
    else if (is_split(w->format)) unpack_split_rows(to, w, col, first, end);
    else unpack_rows_as(to, w, col, first, end, TK_I8);
}

static void cut_strips(float *to, const void *from, int format, size_t stride, int depth, int cols) {
    for (int k = 0; k < depth; k++) {
        for (int i = 0; i < (int)round_up(cols, PANEL); i += LANES) {
            const char *at = (const char *)from + k * stride + i * (format_bits(format) / 8);
            prefetch(at, 4 * stride);
            vi values = i < cols ? (vi)load_some_as(at, cols - i, format) : (vi){0};
            store(to + ((size_t)i / PANEL * depth + k) * PANEL + i % PANEL, values);
        }
    }
}
