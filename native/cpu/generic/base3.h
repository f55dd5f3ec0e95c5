/* Ternary weights times one token, five trits to a byte. tk.h describes the order.
 *
 * Five codes are a number c below 243, and their byte is any s with floor(243 s / 256) = c. With s' = 3s mod 256, the
 * first code is (3s - s') / 256, and s' holds the others. So the bytes are never decoded: the inputs are multiplied by
 * both s and s', and the two sums are combined once for each block. */

typedef uint8_t vb __attribute__((vector_size(VECTOR_BYTES)));

enum { BLOCK_BYTES = BASE3_BLOCK / 16 * LINE }; /* of a block of a panel, in 2-bit codes */

INLINE vb tripled(vb s) { return s + s + s; }

/* One vector of each of five blocks' lines becomes one of each of four lines. */
INLINE void encode_base3(char *to, const char *from) {
    unrolled_for (int quad = 0; quad < 4; quad++) {
        vb c = {0};
        unrolled_for (int block = 0; block < 5; block++)
            c = tripled(c) + (vb)((vu)load(from + block * BLOCK_BYTES) >> 2 * quad & 0x03030303);
        /* c + (55 c + 1019) / 1024 is such an s for every c. The product needs 16 bits. */
        const vw low = (((vw)c & 0xFF) * 55 + 1019) >> 10, high = (((vw)c >> 8) * 55 + 1019) >> 10;
        store(to + quad * LINE, (vi)(c + (vb)(low | high << 8)));
    }
}

INLINE void decode_base3(char *to, const char *from) {
    vb s[4];
    unrolled_for (int quad = 0; quad < 4; quad++) s[quad] = (vb)load(from + quad * LINE);
    unrolled_for (int block = 0; block < 5; block++) {
        vb codes = {0};
        unrolled_for (int quad = 0; quad < 4; quad++) {
            const uint8_t one = 1 << 2 * quad;
            codes += ((vb)(s[quad] > 85) & one) + ((vb)(s[quad] > 170) & one);
            s[quad] = tripled(s[quad]);
        }
        store(to + block * BLOCK_BYTES, (vi)codes);
    }
}

static void reorder_base3(const tk_panels *w, const char *from, int first, int end, int back) {
    const size_t steps = w->depth / BASE3_STEP, left_over = tk_panel_bytes(w) - steps * 5 * BLOCK_BYTES;
    const size_t to_step = (back ? 5 : 4) * BLOCK_BYTES, from_step = (back ? 4 : 5) * BLOCK_BYTES;
    char *to = (char *)w->lines + first * (steps * to_step + left_over);
    from += first * (steps * from_step + left_over);
    for (int panel = first; panel < end; panel++, to += left_over, from += left_over) {
        for (size_t step = 0; step < steps; step++, to += to_step, from += from_step) {
            for (int line = 0; line < BLOCK_BYTES; line += LINE) {
                unrolled_for (int v = 0; v < LINE; v += VECTOR_BYTES) {
                    if (back) decode_base3(to + line + v, from + 4 * line + v);
                    else encode_base3(to + 4 * line + v, from + line + v);
                }
            }
        }
        memcpy(to, from, left_over);
    }
}

/* The sums of codes times inputs of each of five blocks. */
INLINE void sum_base3(vi sums[5][WIDEST], const char *line, const int8_t *x) {
    vi before[5][PER_LINE] = {{{0}}}, after[5][PER_LINE] = {{{0}}}; /* by s, and by s' */
    for (int k = 0; k < BASE3_BLOCK; k += 4, line += LINE) {
        prefetch_stream(line, 0);
        unrolled_for (int v = 0; v < PER_LINE; v++) {
            vb s = (vb)load(line + v * VECTOR_BYTES);
            unrolled_for (int block = 0; block < 5; block++) {
                const vi inputs = splat_quad(x + block * BASE3_BLOCK + k);
                before[block][v] = dot_add(before[block][v], (vi)s, inputs);
                s = tripled(s);
                after[block][v] = dot_add(after[block][v], (vi)s, inputs);
                PIN(s); /* or GCC multiplies the first by 9, 27 and so on, each from scratch */
                PIN(before[block][v]);
                PIN(after[block][v]);
            }
        }
    }
    unrolled_for (int block = 0; block < 5; block++)
        unrolled_for (int v = 0; v < PER_LINE; v++) sums[block][v] = (3 * before[block][v] - after[block][v]) >> 8;
}

/* A segment is a block or the whole depth. They are scaled and added as `dot_block` does, so the bits are the same. */
static void dot_base3(const tk_panels *w, const tk_rounded *x, const tk_tile *tile) {
    for (int row = tile->first_row; row < tile->end_row; row += PANEL) {
        const char *line = tk_panel_lines(w, row / PANEL), *scales = tk_panel_scales(w, row / PANEL, 0);
        vi total[PER_LINE] = {{0}};
        vf y[PER_LINE] = {{0}};
        for (int k = 0, segment = 0, group_end = w->group; k < w->depth;) {
            const int blocks = w->depth - k >= BASE3_STEP ? 5 : 1;
            vi sums[5][WIDEST] = {{{0}}};
            if (blocks == 5) sum_base3(sums, line, x->codes + k);
            else dot_run(sums, line, 0, x->codes + k, 0, min_int(BASE3_BLOCK, w->depth - k), TK_TRITS, 1, 1);
            line += (blocks == 5 ? 4 : 1) * BLOCK_BYTES;
            unrolled_for (int block = 0; block < 5; block++) {
                if (block == blocks) break;
                k += BASE3_BLOCK;
                unrolled_for (int v = 0; v < PER_LINE; v++) total[v] += sums[block][v];
                if (x->segments == 1 && k < w->depth) continue;
                unrolled_for (int v = 0; v < PER_LINE; v++) {
                    const vf scale = load_scales(scales, v, w->scale_format) * x->scales[segment];
                    y[v] = fmadd(to_floats(total[v] - x->sums[segment]), scale, y[v]);
                    total[v] = (vi){0};
                }
                segment++;
                if (k == group_end) {
                    scales += w->scale_format == TK_F32 ? LINE : LINE / 2;
                    group_end += w->group;
                    prefetch(scales, AHEAD / 2);
                }
            }
        }
        for (int v = 0, at = row; v < PER_LINE && at < w->rows; v++, at += LANES) {
            const vf bias = tile->bias ? load_some(tile->bias + at, w->rows - at) : (vf){0};
            store_some(tile->y + at, y[v] + bias, w->rows - at);
        }
    }
}

static void dot_in_any_order(const tk_panels *w, const tk_rounded *x, const tk_tile *tile) {
    (w->order == TK_BASE3 ? dot_base3 : dot)(w, x, tile);
}
