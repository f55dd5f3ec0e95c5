/* Integer weights times int8 inputs, by byte dot products. */

/* Stores values from -127 to 127 as bytes, and returns them as integers. */
INLINE vi store_rounded(int8_t *to, vf values) {
    const vi codes = (vi)((vu)(values + ROUNDER) << 24) >> 24;
    store_i8(to, codes);
    return codes;
}

/* Fills one token's codes, scales and sums. Each `block` of inputs gets a scale. */
static void round_row(const tk_rounded *to, int token, const float *x, int cols, int block) {
    int8_t *codes = to->codes + (size_t)token * to->depth;
    size_t segment = (size_t)token * to->segments;
    for (int start = 0; start < cols; start += block) {
        float factor = int8_factor(x + start, min_int(block, cols - start)), scale = 1.0f / factor;
        int end = start + block >= cols ? to->depth : start + block;
        for (int k = start; k < end; segment++) {
            const int stop = min_int(k + to->segment, end), whole = min_int(stop, cols) - LANES;
            vi sum = {0};
            for (; k <= whole; k += LANES) sum += store_rounded(codes + k, load_f32(x + k) * factor);
            for (; k < stop; k += LANES)
                sum += store_rounded(codes + k, (k < cols ? load_some(x + k, cols - k) : (vf){0}) * factor);
            to->scales[segment] = scale;
            to->sums[segment] = (int32_t)sum_lanes(to_floats(sum)); /* below 2^24, so exact */
        }
    }
}

/* Four inputs, in every lane. */
INLINE vi splat_quad(const int8_t *x) {
    int32_t quad;
    memcpy(&quad, x, 4);
    return splat_int(quad);
}

/* The sums that each token keeps, for its quads in turn. Few tokens need several to hide a dot product's latency. */
INLINE int chains_for(const int tokens, const int bits) {
    if (!FUSED_DOT) return 1;
    if (tokens == 1) return 4;
    return bits == 2 && 2 * tokens <= DOT_TOKENS ? 2 : 1;
}

/* Adds the products of `count` inputs, few enough for 16-bit lanes, to `sums`. Panels are `apart` bytes apart. */
INLINE void dot_run(vi sums[][WIDEST], const char *line, size_t apart, const int8_t *x, size_t depth, int count,
                    const int format, const int panels, const int tokens) {
    const int bits = format_bits(format), quads = 8 / bits, across = panels * PER_LINE;
    const int chains = chains_for(tokens, bits);
    /* With sums of their own, odd 2-bit quads can stay where they are, times 4. That saves two shifts a line. */
    const int in_place = bits == 2 && chains > 1;
    vd parts[DOT_TOKENS][WIDEST]; /* by token, and then by chain */
    vi wide[DOT_TOKENS][WIDEST];  /* the same for TK_I8, whose sums need 32 bits */
    unrolled_for (int i = 0; i < tokens * chains; i++)
        unrolled_for (int v = 0; v < across; v++) parts[i][v] = (vd){0}, wide[i][v] = (vi){0};

    const int8_t *from[DOT_TOKENS];
    unrolled_for (int t = 0; t < tokens; t++) {
        from[t] = x + t * depth;
        if (panels > 1) __asm__("" : "+r"(from[t])); /* or GCC spills an offset for each token and quad */
    }

    for (size_t k = 0; k < (size_t)count; k += 16) {
        unrolled_for (int quad = 0; quad < 4; quad++) {
            /* A line holds `quads` quads, each in a plane of bits of its own. */
            int plane = quad % quads, shift = in_place ? plane / 2 * 4 : plane * bits;
            uint32_t mask = ((1u << bits) - 1) * 0x01010101u << (plane * bits - shift);
            vi codes[WIDEST];
            unrolled_for (int p = 0; p < panels; p++)
                if (plane == 0) prefetch_stream(line + p * apart, (panels - 1) * apart);
            unrolled_for (int v = 0; v < across; v++)
                codes[v] = (vi)((vu)load(line + v / PER_LINE * apart + v % PER_LINE * VECTOR_BYTES) >> shift & mask);
            unrolled_for (int t = 0; t < tokens; t++) {
                vi inputs = splat_quad(from[t] + k + 4 * quad);
                int i = t * chains + quad % chains;
                unrolled_for (int v = 0; v < across; v++) {
                    if (format == TK_I8) {
                        wide[i][v] = dot_i8(wide[i][v], codes[v], inputs);
                        PIN(wide[i][v]);
                    } else {
                        parts[i][v] = dot_add(parts[i][v], codes[v], inputs);
                        PIN(parts[i][v]);
                    }
                }
            }
            if (plane == quads - 1) line += LINE;
        }
    }

    unrolled_for (int t = 0; t < tokens; t++) {
        const int first = t * chains;
        unrolled_for (int v = 0; v < across; v++) {
            unrolled_for (int i = 1; i < chains; i++) {
                parts[first][v] += in_place && i % 2 ? parts[first + i][v] >> 2 : parts[first + i][v];
                wide[first][v] += wide[first + i][v];
            }
            sums[t][v] += format == TK_I8 ? wide[first][v] : dot_total(parts[first][v]);
        }
    }
}

/* Quad `quad` of the 16 inputs from k on, for the rows whose words are at `words` in a split panel's first line. */
INLINE vi split_codes(const char *words, size_t k, const int quad, const int format) {
    const tk_field low = low_field(k, quad, format), upper = upper_field(k, quad, format);
    const vu nibbles = (vu)load(words + low.word * LINE) >> low.shift & low.mask;
    /* Only the first shift depends on k, so the four quads share it. */
    const int shared = upper_field(k, 0, format).shift, own = upper_field(0, quad, format).shift;
    const vu rest = (vu)load(words + upper.word * LINE) >> shared;
    return (vi)(nibbles | ((own < 4 ? rest << (4 - own) : rest >> (own - 4)) & upper.mask << 4));
}

/* `dot_run` for a split format, on the inputs from k to `end`. */
INLINE void dot_split(vi sums[][WIDEST], const char *lines, size_t apart, const int8_t *x, size_t depth, size_t k,
                      size_t end, const int format, const int panels, const int tokens) {
    const int across = panels * PER_LINE, run = format == TK_I5 ? 4 : 2; /* run * 2 * code * 127 fits 16 bits */
    for (; k < end; k += 16) {
        unrolled_for (int p = 0; p < panels; p++)
            unrolled_for (int i = 0; i < 3; i++)
                prefetch_stream(lines + p * apart + k * format_bits(format) * 2 + i * LINE, (panels - 1) * apart);
        vd parts[DOT_TOKENS][WIDEST];
        unrolled_for (int quad = 0; quad < 4; quad++) {
            unrolled_for (int v = 0; v < across; v++) {
                const char *words = lines + v / PER_LINE * apart + v % PER_LINE * VECTOR_BYTES;
                const vi codes = split_codes(words, k, quad, format);
                unrolled_for (int t = 0; t < tokens; t++) {
                    const vi inputs = splat_quad(x + t * depth + k + 4 * quad);
                    if (FUSED_DOT) {
                        sums[t][v] = (vi)dot_add((vd)sums[t][v], codes, inputs);
                    } else {
                        parts[t][v] = dot_add(quad % run ? parts[t][v] : (vd){0}, codes, inputs);
                        PIN(parts[t][v]);
                        if (quad % run == run - 1) sums[t][v] += dot_total(parts[t][v]);
                    }
                }
            }
        }
    }
}

/* `panels` panels times `tokens` tokens. `whole` promises that each segment is a single run. */
INLINE void dot_block(const tk_panels *w, const tk_rounded *x, const tk_tile *tile, int row, int token,
                      const int format, const int panels, const int tokens, const int whole) {
    const int zero = format == TK_I8 ? I8_ZERO : code_offset(format), across = panels * PER_LINE;
    const int run = format == TK_TRITS ? 256 : format == TK_I4 ? 32 : 128; /* run / 2 * code * 127 fits 16 bits */
    const int depth = x->depth, segments = x->segments, segment = x->segment, scale_format = w->scale_format;
    const float mean_code = w->format == TK_UPPER_BITS ? (8 - 1.5f) / 4 : 1.5f; /* so that 4 upper + lower is the i4 */
    const size_t apart = tk_panel_bytes(w), scales_apart = tk_panel_scales(w, 1, 0) - tk_panel_scales(w, 0, 0);
    const char *lines = (const char *)w->lines + row / PANEL * apart;
    const char *scales = tk_panel_scales(w, row / PANEL, 0);
    const int8_t *codes = x->codes + (size_t)token * depth;
    const float *input_scale = x->scales + (size_t)token * segments;
    const int32_t *input_sum = x->sums + (size_t)token * segments;

    vf y[DOT_TOKENS][WIDEST];
    unrolled_for (int t = 0; t < tokens; t++)
        unrolled_for (int v = 0; v < across; v++) y[t][v] = (vf){0};

    for (int k = 0, group_end = w->group; k < depth; input_scale++, input_sum++) {
        vi sums[DOT_TOKENS][WIDEST];
        unrolled_for (int t = 0; t < tokens; t++)
            unrolled_for (int v = 0; v < across; v++) sums[t][v] = (vi){0};
        int end = min_int(k + segment, depth);
        do {
            int count = whole ? end - k : min_int(run, end - k);
            const char *line = lines + (size_t)k * format_bits(format) * 2;
            if (is_split(format)) dot_split(sums, lines, apart, codes, depth, k, k + count, format, panels, tokens);
            else dot_run(sums, line, apart, codes + k, depth, count, format, panels, tokens);
            k += count;
        } while (!whole && k < end);

        unrolled_for (int v = 0; v < across; v++) {
            vf scale = load_scales(scales + v / PER_LINE * scales_apart, v % PER_LINE, scale_format);
            unrolled_for (int t = 0; t < tokens; t++) {
                vf sum = to_floats(sums[t][v] - zero * input_sum[t * segments]);
                if (format == TK_UPPER_BITS) sum -= mean_code * (float)input_sum[t * segments];
                y[t][v] = fmadd(sum, scale * input_scale[t * segments], y[t][v]);
            }
        }
        if (k == group_end) {
            scales += scale_format == TK_F32 ? LINE : LINE / 2;
            group_end += w->group;
            prefetch(scales, AHEAD / 4);
        }
    }

    for (int v = 0; v < across && row < w->rows; v++, row += LANES) {
        vf bias = tile->bias ? load_some(tile->bias + row, w->rows - row) : (vf){0};
        for (int t = 0; t < tokens; t++)
            store_some(tile->y + (size_t)(token + t) * w->rows + row, y[t][v] + bias, w->rows - row);
    }
}

INLINE void dot_tile(const tk_panels *w, const tk_rounded *x, const tk_tile *tile, const int format, const int whole) {
    const int end = tile->end_token;
    for (int row = tile->first_row; row < tile->end_row;) {
        const int end_row = min_int(row + ABREAST * PANEL, tile->end_row);
        int first = tile->first_token;
        if (ABREAST > 1 && end_row - row > (ABREAST - 1) * PANEL) /* fused sums have 32 bits, and need no runs */
            for (; first + DOT_TOKENS <= end; first += DOT_TOKENS)
                dot_block(w, x, tile, row, first, format, ABREAST, DOT_TOKENS, whole || FUSED_DOT);
        for (; row < end_row; row += PANEL) {
            int t = first;
            for (; t + DOT_TOKENS <= end; t += DOT_TOKENS) dot_block(w, x, tile, row, t, format, 1, DOT_TOKENS, whole);
            /* The rest go in one pass. In a second, the memory would idle. */
#define DOT_REST(n) \
    if (n < DOT_TOKENS && end - t == n) dot_block(w, x, tile, row, t, format, 1, n % DOT_TOKENS, whole)
            DOT_REST(1);
            DOT_REST(2);
            DOT_REST(3);
            DOT_REST(4);
            DOT_REST(5);
            DOT_REST(6);
            DOT_REST(7);
        }
    }
}

static void dot(const tk_panels *w, const tk_rounded *x, const tk_tile *tile) {
    if (w->format == TK_TRITS) dot_tile(w, x, tile, TK_TRITS, 0);
    else if (w->format == TK_I8) dot_tile(w, x, tile, TK_I8, 1);
    else if (w->format == TK_I6) dot_tile(w, x, tile, TK_I6, 1);
    else if (w->format == TK_I5) dot_tile(w, x, tile, TK_I5, 1);
    else if (x->segment <= 32) dot_tile(w, x, tile, TK_I4, 1);
    else dot_tile(w, x, tile, TK_I4, 0);
}

static void dot_halves(const tk_panels *w, const tk_rounded *x, const tk_tile *tile) {
    dot_tile(w, x, tile, TK_UPPER_BITS, 0);
}

static void gather_panel(void *lines, const char *const rows[PANEL], const char *const next[PANEL], int words) {
    float *to = lines;
    const int whole_lines = words / 16;
    for (int turn = 0; turn < turns_for(whole_lines); turn++) {
        const int first = 16 * line_in_turn(turn);
        for (int r = 0; r < PANEL && first + 16 <= words; r += 4) {
            unrolled_for (int i = 0; i < 4; i++) prefetch_far(next[r + i], 4 * first);
            unrolled_for (int word = 0; word < 16; word += 4) {
                v4 square[4];
                unrolled_for (int i = 0; i < 4; i++) memcpy(&square[i], rows[r + i] + 4 * (first + word), sizeof(v4));
                store_transposed(to + (first + word) * PANEL + r, PANEL, square);
            }
        }
    }
    for (int word = 16 * whole_lines; word < words; word++)
        for (int r = 0; r < PANEL; r++) memcpy(to + word * PANEL + r, rows[r] + 4 * word, 4);
}
