/* Ternary weights times many int8 tokens, by lookup.
 *
 * A packed byte holds four trits, so its product with four inputs is one of 81 sums. A table
 * lists those sums for 32 tokens, one cache line each, and a lookup then does 128 multiply-adds
 * with one load and one addition per vector. A pass builds the four tables of one line of
 * weights (21 KB, inside L1) and walks all rows, whose running sums stream through from L2. */

enum { ENTRIES = 81, TABLE_BYTES = ENTRIES * LINE };

/* Tokens sit in 16-bit lanes such that low_words and high_words give them back in order. */
INLINE int token_lane(int t) { return t / (2 * LANES) * 2 * LANES + t % LANES * 2 + t / LANES % 2; }

/* to: (depth / 2, 32) pairs of codes, then (segments, 32) scales. */
static void interleave(void *to, const tk_rounded *x, int first_token, int end_token) {
    uint16_t *pairs = to;
    float *scales = (float *)(pairs + (size_t)x->depth / 2 * TABLE_TOKENS);
    const int depth = x->depth, tokens = end_token - first_token;
    if (tokens < TABLE_TOKENS) memset(to, 0, tk_interleaved_bytes(x));
    for (int start = 0; start < depth; start += 256) {
        for (int t = 0; t < tokens; t++) {
            const int8_t *codes = x->codes + (size_t)(first_token + t) * depth;
            uint16_t *lane = pairs + token_lane(t);
            for (int k = start, end = min_int(start + 256, depth); k < end; k += 16)
                unrolled_for (int i = 0; i < 16; i += 2)
                    memcpy(lane + (size_t)(k + i) / 2 * TABLE_TOKENS, codes + k + i, 2);
        }
    }
    for (int s = 0; s < x->segments; s++)
        for (int t = 0; t < tokens; t++)
            scales[s * TABLE_TOKENS + t] = x->scales[(size_t)(first_token + t) * x->segments + s];
}

/* Table j, entry sum(code[q] * 3^q), holds sum(trit[q] * input[4q + j]). */
INLINE void build_tables(char *tables, const char *pairs) {
    for (int j = 0; j < 4; j++) {
        for (int v = 0; v < PER_LINE; v++) {
            vs x[4];
            unrolled_for (int q = 0; q < 4; q++) {
                vs pair = (vs)load(pairs + (2 * q + j / 2) * LINE + v * VECTOR_BYTES);
                x[q] = j % 2 ? high_bytes(pair) : low_bytes(pair);
            }
            vs low[9] = {-x[1] - x[0], -x[1], x[0] - x[1], -x[0], {0}, x[0], x[1] - x[0], x[1], x[1] + x[0]};
            char *entry = tables + j * TABLE_BYTES + v * VECTOR_BYTES;
            vs outer = -x[3];
            for (int a = 0; a < 3; a++, outer += x[3]) {
                vs high = outer - x[2];
                unrolled_for (int b = 0; b < 3; b++, high += x[2])
                    unrolled_for (int c = 0; c < 9; c++, entry += LINE) store(entry, (vi)(high + low[c]));
            }
        }
    }
}

/* The table offsets of a line's bytes: offsets[j % 2][2 * row + j / 2] for byte j. */
INLINE void find_entries(uint16_t offsets[2][2 * PANEL], const char *line) {
    unrolled_for (int v = 0; v < PER_LINE; v++) {
        vw bytes = (vw)load(line + v * VECTOR_BYTES);
        vw nibbles = bytes - (bytes >> 2 & 0x3333);         /* codes a + 4b become a + 3b */
        vw entries = nibbles - (nibbles >> 4 & 0x0F0F) * 7; /* and nibbles a + 16b become a + 9b */
        store(offsets[0] + v * 2 * LANES, (vi)((entries & 0xFF) << 6));
        store(offsets[1] + v * 2 * LANES, (vi)(entries >> 8 << 6));
    }
}

typedef struct {
    const tk_panels *w;
    const char *tables;
    char *sums;                /* (rows, 32) int16: the current run of at most 256 inputs */
    float *totals;             /* (rows, 32): finished runs */
    const float *input_scales; /* (32), or NULL to keep the totals as exact integers */
    int first_panel, panels, k;
} table_pass;

/* One line of weights for all rows. A run `opens` with its first line and `closes` with its last. */
INLINE void look_up(const table_pass *pass, const int opens, const int closes, const int scaled) {
    const tk_panels *w = pass->w;
    const size_t stride = tk_panel_bytes(w);
    const char *line = (const char *)w->lines + pass->first_panel * stride + (size_t)pass->k * 4;
    const char *tables = pass->tables, *stored = tk_panel_scales(w, pass->first_panel, pass->k);
    const size_t scale_stride = tk_panel_scales(w, 1, 0) - tk_panel_scales(w, 0, 0);
    char *sums = pass->sums;
    float *totals = pass->totals;
    vf input_scales[2 * PER_LINE];
    unrolled_for (int v = 0; v < 2 * PER_LINE; v++)
        input_scales[v] = scaled ? load_f32(pass->input_scales + v * LANES) : (vf){0};

    /* Offsets are found a panel early, so that their stores have retired before they are read. */
    _Alignas(LINE) uint16_t offsets[2][2][2 * PANEL];
    find_entries(offsets[0], line);
    for (int panel = 0, panels = pass->panels; panel < panels; panel++) {
        prefetch(line, panel + 8 < panels ? 8 * stride : (8 - panels) * stride + LINE);
        if (panel + 1 < panels) find_entries(offsets[~panel & 1], line += stride);
        float scales[PANEL];
        if (scaled) {
            prefetch(stored, 8 * scale_stride);
            unrolled_for (int v = 0; v < PER_LINE; v++)
                store(scales + v * LANES, (vi)load_scales(stored, v, w->scale_format));
            stored += scale_stride;
        }
        const uint16_t *at = offsets[panel & 1][0];
        __asm__("" : "+r"(at) : : "memory"); /* plain loads beat extracting lanes */
        unrolled_for (int r = 0; r < PANEL; r++, sums += LINE) {
            const char *entries[4];
            unrolled_for (int j = 0; j < 4; j++)
                entries[j] = tables + j * TABLE_BYTES + at[j % 2 * 2 * PANEL + 2 * r + j / 2];
            unrolled_for (int v = 0; v < PER_LINE; v++) {
                vs sum = opens ? (vs){0} : (vs)load(sums + v * VECTOR_BYTES);
                unrolled_for (int j = 0; j < 4; j++) sum += (vs)load(entries[j] + v * VECTOR_BYTES);
                if (!closes) {
                    store(sums + v * VECTOR_BYTES, (vi)sum);
                    continue;
                }
                unrolled_for (int half = 0; half < 2; half++, totals += LANES) {
                    vf part = to_floats(half ? high_words(sum) : low_words(sum)), total = load_f32(totals);
                    total = scaled ? fmadd(part, scales[r] * input_scales[2 * v + half], total) : total + part;
                    store(totals, (vi)total);
                }
            }
        }
    }
}

/* Writes the totals to y, scaling them first if they are still integers. */
static void write_totals(const tk_panels *w, const tk_tile *tile, const float *totals, const float *input_scales) {
    enum { SPAN = 8 * PANEL }; /* rows written to a token at a time */
    for (int first = tile->first_row; first < tile->end_row; first += SPAN) {
        int end = min_int(first + SPAN, tile->end_row);
        _Alignas(LINE) float by_token[SPAN / PANEL][TABLE_TOKENS][PANEL], scales[SPAN];
        for (int p = 0; first + p * PANEL < end; p++, totals += PANEL * TABLE_TOKENS) {
            const char *stored = tk_panel_scales(w, first / PANEL + p, 0);
            unrolled_for (int v = 0; v < PER_LINE; v++)
                store(scales + p * PANEL + v * LANES, (vi)load_scales(stored, v, w->scale_format));
            transpose(by_token[p], totals, PANEL, TABLE_TOKENS);
        }
        for (int t = 0; t < tile->end_token - tile->first_token; t++) {
            float *y = tile->y + (size_t)(tile->first_token + t) * w->rows + first;
            for (int i = 0, left = end - first; left > 0; i += LANES, left -= LANES) {
                vf value = load_f32(by_token[i / PANEL][t] + i % PANEL);
                if (input_scales) value *= load_f32(scales + i) * input_scales[t];
                store_some(y + i, value + (tile->bias ? load_some(tile->bias + first + i, left) : (vf){0}), left);
            }
        }
    }
}

static void table(const tk_panels *w, const tk_rounded *x, const void *interleaved, const tk_tile *tile,
                  void *scratch) {
    const char *pairs = interleaved;
    const float *input_scales = (const float *)(pairs + (size_t)x->depth * TABLE_TOKENS);
    const int scaled = x->segments > 1, run = scaled ? x->segment : 256; /* 256 * 127 fits 16 bits */
    table_pass pass = {
        .w = w, .tables = scratch, .sums = (char *)scratch + 4 * TABLE_BYTES, .first_panel = tile->first_row / PANEL};
    pass.panels = ceil_div(tile->end_row - tile->first_row, PANEL);
    pass.totals = (float *)(pass.sums + pass.panels * PANEL * LINE);
    memset(pass.totals, 0, (size_t)pass.panels * PANEL * TABLE_TOKENS * sizeof(float));

    for (pass.k = 0; pass.k < x->depth; pass.k += 16) {
        int opens = pass.k % run == 0, closes = (pass.k + 16) % run == 0 || pass.k + 16 == x->depth;
        pass.input_scales = scaled ? input_scales + pass.k / run * TABLE_TOKENS : NULL;
        build_tables(scratch, pairs + (size_t)pass.k * TABLE_TOKENS);
        if (opens && closes) memset(pass.sums, 0, (size_t)pass.panels * PANEL * LINE);
        if (closes && scaled) look_up(&pass, 0, 1, 1);
        else if (closes) look_up(&pass, 0, 1, 0);
        else if (opens) look_up(&pass, 1, 0, 0);
        else look_up(&pass, 0, 0, 0);
    }
    write_totals(w, tile, pass.totals, scaled ? NULL : input_scales);
}
