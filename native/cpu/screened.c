/* A product by i4 weights that reads the upper two bits of every code, and the lower two only in the best rows. */
#include "engine.h"

static int groups_of(const tk_panels *w) { return ceil_div(w->depth, w->group); }
static char *lower_row(const tk_halves *h, size_t row) { return (char *)h->lower + row * (h->upper.depth / 4); }

/* ---- Packing ---- */

typedef struct {
    tk_engine *engine;
    const tk_matrix *from;
    const tk_halves *to;
} pack_job;

/* The low two bits of each nibble of two TK_I4 words, as one word of 2-bit codes. */
static inline uint32_t squeezed(uint32_t first, uint32_t second) {
    const uint32_t quads = (first & 0x33333333) | (second & 0x33333333) << 2; /* in the order 0, 2, 1, 3 */
    const uint32_t differ = (quads ^ quads >> 2) & 0x0C0C0C0C;
    return quads ^ differ ^ differ << 2;
}

static void pack_panels(const void *context, int first, int end, int thread) {
    const pack_job *j = context;
    const tk_panels *w = &j->to->upper;
    const size_t bytes = tk_panel_bytes(w), words = bytes / 4;
    uint32_t *whole = tk_scratch(j->engine, thread, 3 * bytes), *lower = whole + 2 * words;
    for (int panel = first; panel < end; panel++) {
        uint32_t *upper = (uint32_t *)w->lines + panel * words;
        tk_pack_codes(j->from, memset(whole, 0, 2 * bytes), 2 * words, panel);
        tk_pack_scales(j->from, w, panel);
        for (size_t at = 0; at < words; at += PANEL) {
            const uint32_t *pair = whole + 2 * at;
            for (int r = 0; r < PANEL; r++) upper[at + r] = squeezed(pair[r] >> 2, pair[PANEL + r] >> 2);
            for (int r = 0; r < PANEL; r++) lower[at + r] = squeezed(pair[r], pair[PANEL + r]);
        }
        for (int r = 0; r < PANEL; r++) {
            uint32_t *row = (uint32_t *)lower_row(j->to, panel * PANEL + r);
            for (size_t word = 0; word < words / PANEL; word++) row[word] = lower[word * PANEL + r];
        }
    }
}

EXPORT int tk_pack_halves(tk_engine *engine, const tk_matrix *from, const tk_halves *to) {
    const pack_job j = {engine, from, to};
    if (!tk_reserve_scratch(engine, 3 * tk_panel_bytes(&to->upper))) return TK_NO_MEMORY;
    tk_share_out(engine, ceil_div(from->rows, PANEL), (size_t)from->cols * PANEL, pack_panels, &j);
    return TK_OK;
}

/* ---- The product ---- */

typedef struct {
    const tk_call *call;
    tk_rounded x;
    int32_t *bars; /* (tokens): the rank that a row must reach to be finished */
    int parts;     /* of a token's rows, when they are finished */
    size_t scratch_bytes;
} job;

typedef struct {
    int *rows;       /* (width): those to finish, or the sample that gives the bar */
    tk_panels panel; /* the lower halves of 16 of them */
} workspace;

static size_t lay_out_shared(job *j, char *memory) {
    tk_arena arena = {.start = memory};
    tk_take_rounded(&arena, &j->x, j->call->rows);
    j->bars = tk_take(&arena, j->call->rows * sizeof *j->bars);
    return arena.used;
}

static size_t lay_out_scratch(const job *j, workspace *w, char *memory) {
    tk_arena arena = {.start = memory};
    w->rows = tk_take(&arena, j->call->op->width * sizeof *w->rows);
    w->panel = j->call->op->halves->upper;
    w->panel.format = TK_LOWER_BITS;
    w->panel.rows = PANEL;
    w->panel.lines = tk_take(&arena, tk_panel_bytes(&w->panel));
    w->panel.scales = tk_take_floats(&arena, groups_of(&w->panel) * PANEL);
    return arena.used;
}

static workspace workspace_of(const job *j, int thread) {
    workspace w;
    lay_out_scratch(j, &w, tk_scratch(j->call->engine, thread, j->scratch_bytes));
    return w;
}

static float *results_of(const job *j, size_t token) { return tk_output(j->call) + token * j->call->op->width; }

static void round_tokens(const void *context, int first, int end, int thread) {
    const job *j = context;
    const tk_op *op = j->call->op;
    for (size_t t = first; t < (size_t)end; t++)
        j->call->engine->tier->round_row(&j->x, t, tk_input(j->call, 0) + t * op->in_width, op->in_width, op->block);
}

static void multiply_upper(const void *context, int first_panel, int end_panel, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const int width = call->op->width, first = first_panel * PANEL, end = min_int(end_panel * PANEL, width);
    const tk_tile tile = {first, end, 0, call->rows, NULL, tk_output(call)};
    call->engine->tier->dot_halves(&call->op->halves->upper, &j->x, &tile);
    for (size_t t = 0; t < (size_t)call->rows; t++) {
        const float *prior = tk_input(call, 1) + t * width;
        float *y = results_of(j, t);
        for (int row = first; row < end; row++) y[row] = prior[row] + 4 * y[row];
    }
}

static void bar_task(const void *context, int token, int thread) {
    const job *j = context;
    const tk_op *op = j->call->op;
    int32_t *sample = workspace_of(j, thread).rows;
    j->bars[token] = tk_largest_sampled(results_of(j, token), op->width, op->stride, op->keep, sample);
}

/* Makes a panel of the lower halves of the first 16 of `count` rows, and fetches the next 16. */
static void gather_rows(const tk_tier *tier, const tk_panels *panel, const tk_halves *halves, const int *rows,
                        int count) {
    const int size = format_bytes(panel->scale_format), step = PANEL * size, scale_bytes = groups_of(panel) * step;
    const char *words[2 * PANEL], *scales[2 * PANEL];
    for (int r = 0; r < 2 * PANEL; r++) {
        const int row = rows[min_int(r, count - 1)];
        words[r] = lower_row(halves, row);
        scales[r] = (const char *)halves->upper.scales + (size_t)(row / PANEL) * scale_bytes + row % PANEL * size;
    }
    tier->gather_panel(panel->lines, words, words + PANEL, panel->depth / 16);
    for (int r = 0; r < PANEL; r++) {
        char *to = (char *)panel->scales + r * size;
        for (int at = 0; at < scale_bytes; at += LINE) __builtin_prefetch(scales[PANEL + r] + at, 0, 2);
        if (size == 4)
            for (int at = 0; at < scale_bytes; at += step) memcpy(to + at, scales[r] + at, 4);
        else
            for (int at = 0; at < scale_bytes; at += step) memcpy(to + at, scales[r] + at, 2);
    }
}

/* Adds the products by the lower halves, for a part of one token's rows. Neighbouring tasks have the same part, since
 * tokens share many of their best rows. */
static void finish_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_tier *tier = j->call->engine->tier;
    const int token = task % j->call->rows, part = task / j->call->rows, width = j->call->op->width;
    const int first = tk_share(width, part, j->parts), end = tk_share(width, part + 1, j->parts);
    const tk_rounded x = tk_rounded_from(&j->x, token);
    const workspace w = workspace_of(j, thread);
    float *y = results_of(j, token), products[PANEL];
    const int count = tk_list_reaching(w.rows, y, first, end, j->bars[token]);
    for (int start = 0; start < count; start += PANEL) {
        gather_rows(tier, &w.panel, j->call->op->halves, w.rows + start, count - start);
        tier->dot_halves(&w.panel, &x, &(tk_tile){.end_row = PANEL, .end_token = 1, .y = products});
        for (int r = 0; r < min_int(PANEL, count - start); r++) y[w.rows[start + r]] += products[r];
    }
}

void tk_matmul_screened(const tk_call *call) {
    tk_engine *engine = call->engine;
    const tk_op *op = call->op;
    const tk_panels *upper = &op->halves->upper;
    job j = {.call = call, .x = tk_rounded_shape(op, upper)};
    j.scratch_bytes = lay_out_scratch(&j, &(workspace){0}, NULL);
    char *memory = tk_shared(engine, lay_out_shared(&j, NULL));
    if (!memory || !tk_reserve_scratch(engine, j.scratch_bytes)) return;
    lay_out_shared(&j, memory);

    const size_t panel_cycles = tk_panel_bytes(upper) / 16 * (2 + call->rows);
    tk_share_out(engine, call->rows, upper->depth / 2, round_tokens, &j);
    tk_share_out(engine, ceil_div(op->width, PANEL), panel_cycles, multiply_upper, &j);
    tk_parallel(engine, call->rows, bar_task, &j);
    j.parts = tk_task_count(engine, op->width, upper->depth / 128 + 2);
    tk_parallel(engine, call->rows * j.parts, finish_task, &j);
}
