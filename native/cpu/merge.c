/* An adapter inside the rounding: a weight's panels are made again from its stored codes, and moved by B A. */
#include "engine.h"

typedef struct {
    const tk_call *call;
    double *a; /* (experts, cols, rank) */
    _Atomic int64_t *changed;
} job;

/* One panel's work. */
typedef struct {
    uint8_t *stored; /* its rows, as the file has them */
    uint32_t *words;
    double *b;    /* (rank, 16) */
    float *gains; /* (groups, 16) */
} workspace;

static size_t lay_out(workspace *w, const tk_op *op, char *memory) {
    const tk_matrix *m = op->matrix;
    tk_arena arena = {.start = memory};
    w->stored = tk_take(&arena, PANEL * m->row_bytes);
    w->words = tk_take(&arena, (size_t)op->targets[0].panels->depth * PANEL); /* a byte a code at most */
    w->b = tk_take(&arena, (size_t)op->rank * PANEL * sizeof(double));
    w->gains = tk_take_floats(&arena, (size_t)ceil_div(m->cols, m->group) * PANEL);
    return arena.used;
}

/* Fills w->words with the stored codes of `rows` rows from `first` on. They are read, so the file stays out of memory.
 */
static void read_codes(tk_engine *engine, const tk_op *op, const workspace *w, int first, int rows) {
    const size_t bytes = tk_panel_bytes(op->targets[0].panels);
    tk_matrix part = *op->matrix;
    tk_matrix as_one_row = part;
    as_one_row.offset += first * part.row_bytes;
    as_one_row.data = (const char *)part.data + first * part.row_bytes;
    as_one_row.row_bytes *= rows;
    tk_read_row(engine, &as_one_row, 0, w->stored);
    if (is_split(part.format)) {
        uint32_t *word = w->words;
        for (int k = 0; k < part.cols; k += 4)
            for (int r = 0; r < PANEL; r++)
                *word++ = r < rows ? split_quad_at(w->stored + r * part.row_bytes, 4, k, part.format) : 0;
        return;
    }
    part.data = w->stored;
    part.rows = rows;
    tk_pack_codes(&part, memset(w->words, 0, bytes), bytes / sizeof(uint32_t), 0);
}

/* Copies `count` words, and returns how many of their codes that changes. */
static int64_t replace_words(uint32_t *to, const uint32_t *from, size_t count, int bits) {
    const uint32_t lowest_bits = UINT32_MAX / ((1u << bits) - 1); /* of each code */
    int64_t changed = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t differ = to[i] ^ from[i];
        if (!differ) continue;
        for (int shift = 1; shift < bits; shift *= 2) differ |= differ >> shift;
        changed += __builtin_popcount(differ & lowest_bits);
        to[i] = from[i];
    }
    return changed;
}

/* Likewise for a split format, from words with a byte for each code. */
static int64_t replace_split(uint32_t *to, const uint32_t *from, const tk_matrix *m) {
    int64_t changed = 0;
    for (int k = 0; k < m->cols; k += 4)
        for (int r = 0; r < PANEL; r++) changed += replace_split_quad(to + r, LINE, k, m->format, *from++);
    return changed;
}

static void merge_panels(const void *context, int first_panel, int end_panel, int thread) {
    const job *j = context;
    const tk_op *op = j->call->op;
    const tk_matrix *m = op->matrix;
    const tk_panels *to = op->targets[0].panels;
    const size_t bytes = tk_panel_bytes(to);
    const int rank = op->rank, height = op->experts.rows;
    workspace w;
    lay_out(&w, op, tk_scratch(j->call->engine, thread, lay_out(&w, op, NULL)));
    for (int panel = first_panel; panel < end_panel; panel++) {
        const int first = panel * PANEL, rows = min_int(PANEL, m->rows - first);
        read_codes(j->call->engine, op, &w, first, rows);
        for (int group = 0; group < ceil_div(m->cols, m->group); group++) {
            for (int lane = 0; lane < PANEL; lane++) {
                const float scale = lane < rows ? tk_scale_at(m, first + lane, group) : 0;
                w.gains[group * PANEL + lane] = scale ? op->factor / scale : 0;
            }
        }
        /* Each expert has its own A, so each that has rows here takes a pass, in which B is zero for the others. */
        for (int expert = first / height; expert * height < first + rows; expert++) {
            for (int lane = 0, row = first; lane < PANEL; lane++, row++) {
                for (int r = 0; r < rank; r++)
                    w.b[r * PANEL + lane] = row / height == expert ? op->b[(size_t)row * rank + r] : 0;
            }
            const double *a = j->a + (size_t)expert * m->cols * rank;
            j->call->engine->tier->merge(op, first, a, w.b, w.gains, w.words);
        }
        uint32_t *words = (uint32_t *)((char *)to->lines + panel * bytes);
        const size_t count = bytes / sizeof *words;
        if (is_split(m->format)) atomic_fetch_add(j->changed, replace_split(words, w.words, m));
        else atomic_fetch_add(j->changed, replace_words(words, w.words, count, format_bits(to->format)));
    }
}

void tk_merge(const tk_call *call) {
    const tk_op *op = call->op;
    const size_t cols = op->matrix->cols, rank = op->rank, experts = op->experts.count;
    _Atomic int64_t changed = 0;
    const job j = {call, tk_shared(call->engine, experts * cols * rank * sizeof(double)), &changed};
    if (!j.a || !tk_reserve_scratch(call->engine, lay_out(&(workspace){0}, op, NULL))) return;
    for (size_t expert = 0; expert < experts; expert++) {
        for (size_t k = 0; k < cols; k++)
            for (size_t r = 0; r < rank; r++)
                j.a[(expert * cols + k) * rank + r] = op->a[(expert * rank + r) * cols + k];
    }
    tk_share_out(call->engine, ceil_div(op->matrix->rows, PANEL), cols * (16 + 2 * rank), merge_panels, &j);
    *op->scalar = (float)changed;
}
