/* Ternary weights times int8 tokens, by lookup in registers.
 *
 * vpermt2w picks one of 64 words for each of 32 rows. Six bits of index cover three trits and one
 * bit of a fourth, so two lookups cover seven inputs: 112 multiply-adds each, where a byte dot
 * product does 64.
 *
 * A run of up to 256 inputs is decoded once to indices, which stay in L2. Then, four tokens at a time, the tables of
 * each of its two parts are built in L1, and all rows stream past them. */

enum {
    PART = PERMUTE_STEP,        /* inputs whose tables are in L1 together */
    RUN = 2 * PART,             /* inputs whose sum fits 16 bits */
    MOST_LOOKUPS = 37,          /* of a part */
    ACROSS = PERMUTE_STEP / 32, /* a tile's vectors of 32 rows */
    DOWN = 4,                   /* a tile's tokens */
};

/* A word of a panel has eight trits in each half. The first seven make two lookups; the eighth of
 * each of seven halves make two more. `inputs` lists each lookup's three whole trits and its split one. */
typedef struct {
    int count;
    uint16_t inputs[MOST_LOOKUPS][4];
} lookups;

/* Up to seven inputs as two lookups, which both have the middle one as their split trit. */
static void add_septet(lookups *plan, const int *inputs, int count) {
    for (int side = 0; side < (count > 3 ? 2 : 1); side++, plan->count++) {
        for (int i = 0; i < 4; i++) {
            int field = i == 3 ? 3 : 4 * side + i;
            plan->inputs[plan->count][i] = (uint16_t)(field < count ? inputs[field] : PART); /* that input is zero */
        }
    }
}

/* For a part of `halves` half words. */
static void plan_lookups(lookups *plan, int halves) {
    int spare[7], spares = 0;
    plan->count = 0;
    for (int half = 0; half < halves; half++) {
        int inputs[8];
        for (int field = 0; field < 8; field++)
            inputs[field] = half / 2 * 16 + field % 4 * 4 + half % 2 * 2 + field / 4;
        add_septet(plan, inputs, 7);
        spare[spares++] = inputs[7];
        if (spares < 7 && half + 1 < halves) continue;
        add_septet(plan, spare, spares);
        spares = 0;
    }
}

/* From seven bits of codes to an index: the three trits in base 3, plus 32 for the single bit. */
#define TRIPLE(b) (((b) & 3) + ((b) >> 2 & 3) * 3 + ((b) >> 4 & 3) * 9)
#define LOW_INDEX(b) (TRIPLE(b) % 32 + ((b) >> 6) * 32)
#define HIGH_INDEX(b) (TRIPLE((b) >> 1) % 32 + ((b) & 1) * 32)
#define TRIT_0(i) ((i) % 3 - 1)
#define TRIT_1(i) ((i) / 3 % 3 - 1)
#define TRIT_2(i) ((i) / 9 % 3 - 1)
#define LIST4(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#define LIST16(f, i) LIST4(f, i), LIST4(f, i + 4), LIST4(f, i + 8), LIST4(f, i + 12)
#define LIST32(f, i) LIST16(f, i), LIST16(f, i + 16)
#define LIST128(f) LIST32(f, 0), LIST32(f, 32), LIST32(f, 64), LIST32(f, 96)

INLINE vs *store_septet(vs *to, vw codes, int count) {
    static const _Alignas(LINE) uint8_t indices[2][128] = {{LIST128(LOW_INDEX)}, {LIST128(HIGH_INDEX)}};
    for (int side = 0; side < (count > 3 ? 2 : 1); side++, to += ACROSS) {
        __m512i low = (__m512i)load(indices[side]), high = (__m512i)load(indices[side] + LINE);
        *to = (vs)_mm512_permutex2var_epi8(low, (__m512i)(codes >> 7 * side), high);
    }
    return to;
}

/* The indices of two panels, in the order of plan_lookups and ACROSS vectors apart. The first
 * panel's rows take the even lanes. */
INLINE void decode_pair(vs *to, const char *first, const char *second, int halves) {
    vw spare = {0};
    for (int half = 0, spares = 0; half < halves; half++) {
        vu a = (vu)load(first + half / 2 * LINE), b = (vu)load(second + half / 2 * LINE);
        vw codes = (vw)(half % 2 ? a >> 16 | (b & 0xFFFF0000) : (a & 0xFFFF) | b << 16);
        to = store_septet(to, codes, 7);
        spare |= codes >> 14 << 2 * spares++;
        if (spares < 7 && half + 1 < halves) continue;
        to = store_septet(to, spare, spares);
        spare = (vw){0};
        spares = 0;
    }
}

/* tables: (lookups, DOWN, 2) vectors. `doubled` has each input in both halves of a word. A split
 * trit is its low bit, plus twice its high bit, minus 1; even lookups hold the low bit. */
INLINE void build_part(vs *tables, const lookups *plan, int32_t doubled[DOWN][PART + LANES]) {
    const vs trits[3] = {{LIST32(TRIT_0, 0)}, {LIST32(TRIT_1, 0)}, {LIST32(TRIT_2, 0)}};
    for (int i = 0; i < plan->count; i++) {
        const size_t a = plan->inputs[i][0], b = plan->inputs[i][1], c = plan->inputs[i][2], d = plan->inputs[i][3];
        unrolled_for (int t = 0; t < DOWN; t++, tables += 2) {
            const int32_t *x = doubled[t];
            vs sum = (vs)splat_int(x[a]) * trits[0] + (vs)splat_int(x[b]) * trits[1] + (vs)splat_int(x[c]) * trits[2];
            vs split = (vs)splat_int(x[d]);
            tables[0] = i % 2 ? sum : sum - split;
            tables[1] = i % 2 ? sum + split + split : sum;
        }
    }
}

/* Also prefetches the DOWN rows of `next`, `stride` bytes apart, where the sums will go. */
INLINE void look_up_part(vs sums[DOWN][ACROSS], const vs *indices, const vs *tables, int count, const void *next,
                         size_t stride) {
    for (size_t i = 0; i < (size_t)count; i++, indices += ACROSS) {
        prefetch(next, i % DOWN * stride + i / DOWN % 8 * LINE);
        unrolled_for (int t = 0; t < DOWN; t++, tables += 2) {
            unrolled_for (int r = 0; r < ACROSS; r++) {
                __m512i found = _mm512_permutex2var_epi16((__m512i)tables[0], (__m512i)indices[r], (__m512i)tables[1]);
                sums[t][r] += (vs)found;
                PIN(sums[t][r]);
            }
        }
    }
    /* Or GCC keeps a second copy of each sum, in another type, all through the loop. */
    unrolled_for (int i = 0; i < DOWN * ACROSS; i++) PIN(sums[i / ACROSS][i % ACROSS]);
}

/* Adds panel p's half of `sums` to 32-bit totals. */
INLINE vi widen_onto(vi totals, vs sums, int p) {
    return (vi)_mm512_dpwssd_epi32((__m512i)totals, (__m512i)sums, (__m512i)splat_int(p % 2 ? 0x10000 : 1));
}

/* That half as floats. */
INLINE vf widened(vs sums, int p) {
    return to_floats(p % 2 ? high_words(sums) : (vi)_mm512_madd_epi16((__m512i)sums, (__m512i)splat_int(1)));
}

/* Where all runs share their scales, y holds exact integers until the last. */
INLINE void carry_run(float *y, size_t rows, vs sums[DOWN][ACROSS], const int first) {
    unrolled_for (int t = 0; t < DOWN; t++, y += rows)
        unrolled_for (int p = 0; p < 2 * ACROSS; p++)
            store(y + p * PANEL, widen_onto(first ? (vi){0} : load(y + p * PANEL), sums[t][p / 2], p));
}

/* What turns a run's sums into results. */
typedef struct {
    const float *input_scales, *bias; /* bias is NULL but in the last run */
    const char *scales[2];            /* by part */
    size_t rows, scale_stride;
    int segments, scale_format, first, last;
} run_end;

/* Adds a run's sums to `tokens` by `count` elements of y, scaling them if they are final or have their own scales.
 * If its parts are scaled `apart`, `held` has the first one's sums. */
INLINE void close_run(const run_end *e, float *y, const vs *held, const int apart, vs sums[DOWN][ACROSS], int row,
                      int token, const int tokens, const int count) {
    const float *input_scales = e->input_scales + (size_t)token * e->segments;
    size_t stored = row / PANEL * e->scale_stride;
    unrolled_for (int p = 0; p < 2 * ACROSS; p++, y += PANEL, stored += e->scale_stride) {
        int left = count - p * PANEL;
        if (left <= 0) break;
        vf scales[2] = {{0}};
        unrolled_for (int part = 0; part <= apart; part++)
            scales[part] = load_scales(e->scales[part] + stored, 0, e->scale_format);
        vf bias = e->bias ? load_some(e->bias + row + p * PANEL, left) : (vf){0};
        unrolled_for (int t = 0; t < DOWN; t++) {
            if (t == tokens) break;
            vf total = e->first ? (vf){0} : load_some(y + t * e->rows, left);
            const float *input_scale = input_scales + t * e->segments;
            if (apart) total = fmadd(widened(held[t * ACROSS + p / 2], p), scales[0] * input_scale[0], total);
            const vf factor = scales[apart] * input_scale[apart];
            if (apart || e->segments > 1) total = fmadd(widened(sums[t][p / 2], p), factor, total);
            else if (e->last) total = to_floats(widen_onto((vi)total, sums[t][p / 2], p)) * factor;
            else total = (vf)widen_onto((vi)total, sums[t][p / 2], p);
            store_some(y + t * e->rows, e->last ? total + bias : total, left);
        }
    }
}

/* Puts `length` inputs from k on, of some tokens, in both halves of a word. */
INLINE void double_inputs(int32_t doubled[DOWN][PART + LANES], const tk_rounded *x, int token, int tokens, int k,
                          int length) {
    for (int t = 0; t < tokens; t++) {
        const int8_t *codes = x->codes + (size_t)(token + t) * x->depth + k;
        for (int i = 0; i < length; i += LANES) {
            vu input = (vu) __builtin_convertvector(load_i8(codes + i), vi);
            store(doubled[t] + i, (vi)((input & 0xFFFF) | input << 16));
            prefetch(codes + i, DOWN * (size_t)x->depth);
        }
    }
}

static void permute(const tk_panels *w, const tk_rounded *x, const tk_tile *tile, void *scratch) {
    const int steps = ceil_div(tile->end_row - tile->first_row, PERMUTE_STEP);
    const int panels = ceil_div(tile->end_row - tile->first_row, PANEL);
    const size_t stride = tk_panel_bytes(w);
    const char *lines = (const char *)w->lines + tile->first_row / PANEL * stride;
    vs *tables = scratch;
    vs *unfinished = tables + MOST_LOOKUPS * DOWN * 2; /* (steps, DOWN, ACROSS): sums between parts */
    vs(*indices)[2][MOST_LOOKUPS * ACROSS] = (void *)(unfinished + steps * DOWN * ACROSS); /* by step and part */
    _Alignas(LINE) int32_t doubled[DOWN][PART + LANES] = {{0}};
    lookups plans[2];

    for (int k = 0; k < x->depth; k += RUN) {
        const int last = k + RUN >= x->depth, parts = x->depth - k > PART ? 2 : 1;
        const int scaled_apart = parts == 2 && x->segments > 1 && x->segment == PART;
        int lengths[2];
        for (int part = 0; part < parts; part++) {
            const int start = k + part * PART;
            lengths[part] = min_int(PART, x->depth - start);
            if (!k || last) plan_lookups(&plans[part], lengths[part] / 8);
        }
        for (int pair = 0; pair < steps * ACROSS; pair++) {
            const char *a = lines + min_int(2 * pair, panels - 1) * stride + k * 4;
            const char *b = lines + min_int(2 * pair + 1, panels - 1) * stride + k * 4;
            for (int part = 0; part < parts; part++)
                decode_pair(indices[pair / ACROSS][part] + pair % ACROSS, a + part * PART * 4, b + part * PART * 4,
                            lengths[part] / 8);
        }

        const run_end ending = {
            .input_scales = x->scales + k / x->segment,
            .bias = last ? tile->bias : NULL,
            .scales = {tk_panel_scales(w, 0, k), tk_panel_scales(w, 0, k + (parts - 1) * PART)},
            .rows = w->rows,
            .scale_stride = tk_panel_scales(w, 1, 0) - tk_panel_scales(w, 0, 0),
            .segments = x->segments,
            .scale_format = w->scale_format,
            .first = !k,
            .last = last,
        };
        /* The next run's weights are fetched a few panels at a time, behind this one's arithmetic. */
        const int quota = ceil_div(panels, ceil_div(tile->end_token - tile->first_token, DOWN) * parts);
        int fetched = last ? panels : 0;

        for (int token = tile->first_token; token < tile->end_token; token += DOWN) {
            const int tokens = min_int(DOWN, tile->end_token - token);
            for (int part = 0; part < parts; part++) {
                const int closes = part + 1 == parts;
                const int stop = min_int(fetched + quota, panels), each = ceil_div(quota, steps);
                double_inputs(doubled, x, token, tokens, k + part * PART, lengths[part]);
                build_part(tables, &plans[part], doubled);
                for (int step = 0, row = tile->first_row; step < steps; step++, row += PERMUTE_STEP) {
                    for (int n = 0; n < each && fetched < stop; n++, fetched++)
                        for (int at = 0; at < 4 * RUN; at += LINE)
                            prefetch_far(lines, fetched * stride + (k + RUN) * 4 + at);
                    float *y = tile->y + token * ending.rows + row;
                    vs sums[DOWN][ACROSS], *held = unfinished + step * DOWN * ACROSS;
                    unrolled_for (int i = 0; i < DOWN * ACROSS; i++)
                        sums[i / ACROSS][i % ACROSS] = part && !scaled_apart ? held[i] : (vs){0};
                    look_up_part(sums, indices[step][part], tables, plans[part].count, closes ? y : (float *)held,
                                 closes ? ending.rows * 4 : 4 * LINE);
                    if (!closes)
                        unrolled_for (int i = 0; i < DOWN * ACROSS; i++) held[i] = sums[i / ACROSS][i % ACROSS];
                    else if (tokens < DOWN || row + PERMUTE_STEP > w->rows)
                        close_run(&ending, y, held, scaled_apart, sums, row, token, tokens, w->rows - row);
                    else if (scaled_apart) close_run(&ending, y, held, 1, sums, row, token, DOWN, PERMUTE_STEP);
                    else if (last || x->segments > 1)
                        close_run(&ending, y, held, 0, sums, row, token, DOWN, PERMUTE_STEP);
                    else if (k) carry_run(y, ending.rows, sums, 0);
                    else carry_run(y, ending.rows, sums, 1);
                }
            }
        }
    }
}
