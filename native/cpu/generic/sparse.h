/* Ternary weights times one token, on only some of their rows or columns. tk.h describes the orders. */

/* Four vectors become four in which each word has a byte of each. Done three times, it changes nothing. */
INLINE void zip_four(vi v[4]) {
    vi pairs[4];
    unrolled_for (int i = 0; i < 4; i++) pairs[i] = zip_bytes(v[i % 2 * 2], v[i % 2 * 2 + 1], i / 2);
    unrolled_for (int i = 0; i < 4; i++) v[i] = zip_pairs(pairs[i / 2 * 2], pairs[i / 2 * 2 + 1], i % 2);
}

/* ---- Reordering ---- */

/* In each byte, the four codes of four vectors are a square. This transposes it. */
INLINE void transpose_codes(vi v[4]) {
    unrolled_for (int apart = 2; apart; apart /= 2) {
        unrolled_for (int i = 0; i < 4; i++) {
            if (i & apart) continue;
            const vu differ = ((vu)v[i] >> 2 * apart ^ (vu)v[i + apart]) & (apart == 2 ? 0x0F0F0F0F : 0x33333333);
            v[i + apart] ^= (vi)differ;
            v[i] ^= (vi)(differ << 2 * apart);
        }
    }
}

/* A vector of each of 16 panels, `panel_apart` bytes apart, becomes one of each of their 16 columns. */
INLINE void panels_to_columns(char *columns, size_t column_apart, const char *panels, size_t panel_apart) {
    vi words[16];
    unrolled_for (int p = 0; p < 16; p++) words[p] = load(panels + p * panel_apart);
    unrolled_for (int p = 0; p < 16; p += 4) transpose_codes(words + p);
    unrolled_for (int quad = 0; quad < 4; quad++) {
        vi four[4] = {words[quad], words[4 + quad], words[8 + quad], words[12 + quad]};
        zip_four(four);
        zip_four(four);
        unrolled_for (int c = 0; c < 4; c++) store(columns + (4 * quad + c) * column_apart, four[c]);
    }
}

INLINE void columns_to_panels(char *panels, size_t panel_apart, const char *columns, size_t column_apart) {
    vi words[16];
    unrolled_for (int quad = 0; quad < 4; quad++) {
        vi four[4];
        unrolled_for (int c = 0; c < 4; c++) four[c] = load(columns + (4 * quad + c) * column_apart);
        zip_four(four);
        unrolled_for (int i = 0; i < 4; i++) words[4 * i + quad] = four[i];
    }
    unrolled_for (int p = 0; p < 16; p += 4) transpose_codes(words + p);
    unrolled_for (int p = 0; p < 16; p++) store(panels + p * panel_apart, words[p]);
}

static void reorder_columns(const tk_panels *w, const char *from, int first, int end, int back) {
    const size_t panel_bytes = tk_panel_bytes(w), column_bytes = w->rows / 4;
    char *to = w->lines;
    for (size_t k = first * 16; k < (size_t)end * 16; k += 16) {
        for (size_t row = 0; row < (size_t)w->rows; row += SPARSE_STEP) {
            for (int v = 0; v < LINE; v += VECTOR_BYTES) {
                const size_t in_panel = row / PANEL * panel_bytes + k * 4 + v,
                             in_column = k * column_bytes + row / 4 + v;
                if (back) columns_to_panels(to + in_panel, panel_bytes, from + in_column, column_bytes);
                else panels_to_columns(to + in_column, column_bytes, from + in_panel, panel_bytes);
            }
        }
    }
}

static void reorder_rows(const tk_panels *w, const char *from, int first, int end, int back) {
    const int words = w->depth / 16;
    for (size_t at = first * tk_panel_bytes(w); at < end * tk_panel_bytes(w); at += tk_panel_bytes(w)) {
        if (back) transpose((char *)w->lines + at, from + at, PANEL, words);
        else transpose((char *)w->lines + at, from + at, words, PANEL);
    }
}

/* ---- Sums ---- */

/* Where a dot product takes any unsigned byte, a plane of codes stays in place, and its sum is shifted instead. */
enum { PLANES_STAY = I8_ZERO == 128, PLANE_RUN = FUSED_DOT ? 4096 : 64 }; /* so many dot products fit a sum */

INLINE vi plane_of(vi bytes, const int plane) {
    return (vi)(PLANES_STAY ? (vu)bytes & 0x03030303u << 2 * plane : (vu)bytes >> 2 * plane & 0x03030303u);
}

INLINE vi plane_total(vd sum, const int plane) { return dot_total(sum) >> (PLANES_STAY ? 2 * plane : 0); }

INLINE void list_lines(int *order, int lines) {
    for (int turn = 0; turn < turns_for(lines); turn++)
        if (line_in_turn(turn) < lines) *order++ = line_in_turn(turn);
}

INLINE int32_t sum_int_lanes(vi v) {
    v4i parts[LANES / 4];
    memcpy(parts, &v, sizeof v);
    unrolled_for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

static void sum_rows(int32_t *sums, int first_row, const tk_panels *w, const int8_t *planes, const int *rows,
                     int count) {
    enum { RUN = PLANE_RUN / PER_LINE }; /* lines */
    const size_t bytes = w->depth / 4;
    const int lines = w->depth / SPARSE_STEP;
    int order[MOST_SPARSE_LINES];
    list_lines(order, lines);
    for (int i = 0; i < count; i++) {
        const char *row = (const char *)w->lines + rows[i] * bytes;
        const char *later = (const char *)w->lines + rows[min_int(i + ROWS_AHEAD, count - 1)] * bytes;
        vi total = {0};
        for (int turn = 0; turn < lines;) {
            vd parts[4] = {{0}};
            for (const int end = min_int(turn + RUN, lines); turn < end; turn++) {
                const size_t at = (size_t)order[turn] * LINE;
                prefetch_far(later, at);
                unrolled_for (int v = 0; v < LINE; v += VECTOR_BYTES) {
                    vi codes = load(row + at + v);
                    PIN(codes); /* or it is loaded again for each plane */
                    unrolled_for (int q = 0; q < 4; q++) {
                        parts[q] = dot_add(parts[q], plane_of(codes, q), load(planes + 4 * at + q * LINE + v));
                        PIN(parts[q]);
                    }
                }
            }
            unrolled_for (int q = 0; q < 4; q++) total += plane_total(parts[q], q);
        }
        sums[rows[i] - first_row] = sum_int_lanes(total);
    }
}

/* Adds listed columns first..end to the sums of one vector of a line: to all 16 panels, or to `zips` fours of them. */
INLINE void add_columns(const tk_columns *job, size_t *reads, int first, int end, size_t line, const int v,
                        const int first_zip, const int zips, const int cached) {
    const char *vector = job->block + line * LINE + v * VECTOR_BYTES;
    vd parts[4][4] = {{{0}}};
    for (int i = first; i < end; i += 4) {
        vi words[4];
        unrolled_for (int c = 0; c < 4; c++) {
            words[c] = load(vector + job->offsets[i + c]);
            if (v || first_zip) continue; /* one fetch for each line */
            if (cached) prefetch_far(job->stream, (*reads)++ * job->stream_step);
            else prefetch_far(vector, job->offsets[i + c + COLUMNS_AHEAD]);
        }
        zip_four(words);
        const vi inputs = splat_quad(job->inputs + i);
        unrolled_for (int z = first_zip; z < first_zip + zips; z++) {
            unrolled_for (int q = 0; q < 4; q++) {
                /* All planes meet the same inputs, so the last can be the whole byte, less the others. */
                parts[z][q] = dot_add(parts[z][q], PLANES_STAY && q == 3 ? words[z] : plane_of(words[z], q), inputs);
                PIN(parts[z][q]);
            }
        }
    }
    unrolled_for (int z = first_zip; z < first_zip + zips; z++) {
        if (PLANES_STAY) parts[z][3] -= parts[z][0] + parts[z][1] + parts[z][2];
        unrolled_for (int q = 0; q < 4; q++) {
            int32_t *sums = job->sums + line * SPARSE_STEP + (4 * z + q) * PANEL + v * LANES;
            store(sums, load(sums) + plane_total(parts[z][q], q));
        }
    }
}

/* From memory, a few columns are read whole while the next few arrive. From the cache, the sums stay in registers. */
INLINE void sum_columns_from(const tk_columns job, const int cached) {
    const int run = cached ? 4 * PLANE_RUN : COLUMNS_AHEAD;
    const int zips = VECTOR_BYTES == 32 ? 2 : 4; /* AVX2 has room for 8 sums */
    int order[MOST_SPARSE_LINES];
    size_t reads = 0;
    list_lines(order, job.lines);
    for (int first = 0; first < job.count; first += run)
        for (int turn = 0; turn < job.lines; turn++)
            unrolled_for (int v = 0; v < PER_LINE; v++)
                unrolled_for (int z = 0; z < 4; z += zips)
                    add_columns(&job, &reads, first, min_int(first + run, job.count), order[turn], v, z, zips, cached);
}

static void sum_columns(const tk_columns *job) {
    if (job->stream) sum_columns_from(*job, 1);
    else sum_columns_from(*job, 0);
}

static void scale_sums(const tk_panels *w, const tk_rounded *x, const int32_t *sums, int parts, const tk_tile *tile) {
    const size_t token = tile->first_token;
    const float input_scale = x->scales[token];
    const int32_t input_sum = x->sums[token];
    for (int row = tile->first_row; row < tile->end_row; row += LANES, sums += LANES) {
        vi sum = splat_int(-input_sum);
        for (size_t part = 0; part < (size_t)parts; part++) sum += load(sums + part * w->rows);
        const vf scale = load_scales(w->scales, row / LANES, w->scale_format) * input_scale;
        const vf bias = tile->bias ? load_f32(tile->bias + row) : (vf){0};
        store(tile->y + token * w->rows + row, (vi)(fmadd(to_floats(sum), scale, (vf){0}) + bias));
    }
}
