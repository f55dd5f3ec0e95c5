/* The op Merge on one panel, with a row in each lane. */

typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));

/* One column of B A for the panel's 16 rows. It is summed in f64, so that the order does not show in f32. */
INLINE void low_rank_column(float *to, const double *a, const double *b, int rank) {
    doubles sums[2 * PER_LINE];
    unrolled_for (int v = 0; v < 2 * PER_LINE; v++) sums[v] = (doubles){0};
    for (int r = 0; r < rank; r++, b += PANEL)
        unrolled_for (int v = 0; v < 2 * PER_LINE; v++) sums[v] += a[r] * (doubles)load(b + v * LANES / 2);
    double column[PANEL];
    memcpy(column, sums, sizeof column);
    for (int lane = 0; lane < PANEL; lane++) to[lane] = (float)column[lane];
}

INLINE vi clamped(vi x, int32_t low, int32_t high) {
    return choose(x < low, splat_int(low), choose(x > high, splat_int(high), x));
}

static void merge(const tk_op *op, int first_row, const double *a, const double *b, const float *gains,
                  uint32_t *words) {
    const tk_matrix *m = op->matrix;
    const int bits = is_split(m->format) ? 8 : format_bits(m->format), per_word = 32 / bits;
    const int is_signed = m->format == TK_I8, offset = code_offset(m->format);
    const int32_t lowest = lowest_value(m->format) + offset, highest = highest_value(m->format) + offset;
    const uint32_t mask = (1u << bits) - 1;
    uint32_t key = op->seed, starts[PANEL]; /* what is hashed for each row's first column */
    SCRAMBLE(key);
    for (int lane = 0; lane < PANEL; lane++) starts[lane] = key + (uint32_t)(first_row + lane) * (uint32_t)m->cols;
    for (int first = 0; first < m->cols; first += per_word, words += PANEL) {
        const int count = min_int(per_word, m->cols - first);
        float products[PANEL][PANEL];
        for (int i = 0; i < count; i++) low_rank_column(products[i], a + (size_t)(first + i) * op->rank, b, op->rank);
        for (int lane = 0; lane < PANEL; lane += LANES) {
            const vf gain = load_f32(gains + first / m->group * PANEL + lane);
            vu word = (vu)load(words + lane);
            for (int i = 0; i < count; i++) {
                const int place = i % 4 * 8 + i / 4 * bits;
                vu noise = (vu)load(starts + lane) + (uint32_t)(first + i);
                SCRAMBLE(noise);
                vf x = load_f32(products[i] + lane) * gain + to_floats((vi)(noise >> 8)) * 0x1p-24f;
                x = (vf)choose(x > -256, choose(x < 256, (vi)x, (vi)splat(256)), (vi)splat(-256));
                vi step = __builtin_convertvector(x, vi);
                step += to_floats(step) > x; /* down, not towards zero */
                const vi old = is_signed ? (vi)(word << (24 - place)) >> 24 : (vi)(word >> place & mask);
                const vi code = choose(step == 0, old, clamped(old + step, lowest, highest));
                word = (word & ~(mask << place)) | ((vu)code & mask) << place;
            }
            store(words + lane, (vi)word);
        }
    }
}
