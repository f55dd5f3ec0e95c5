/* Attention's backward pass. A task is one key-value head of one whole sequence, whose weights it
 * computes again a block of queries at a time. The result's columns are dq, then dk, then dv. */
#include "engine.h"

enum { BLOCK = 48 };

typedef struct {
    const tk_call *call;
    const int *starts; /* of each sequence, and the end of the last */
    size_t longest;    /* tokens of a sequence, rounded up to 16 */
    size_t stride;     /* floats per row of scores */
    size_t scratch_bytes;
} job;

/* A task's operands, laid out as the b and the c of a tk_strip. */
typedef struct {
    float *key_blocks, *value_blocks; /* (tokens / 16, head_dim, 16) */
    float *key_strips, *dk, *dv;      /* (head_dim / 16, tokens, 16) */
    float *q_strips, *dy_strips, *dq; /* (head_dim / 16, queries, 16) */
    float *weights, *dscores;         /* (queries, stride) */
} workspace;

static size_t lay_out(const job *j, workspace *w, char *memory) {
    const size_t wide = round_up(j->call->op->head_dim, PANEL);
    tk_arena arena = {.start = memory};
    w->key_blocks = tk_take_floats(&arena, j->longest * wide);
    w->value_blocks = tk_take_floats(&arena, j->longest * wide);
    w->key_strips = tk_take_floats(&arena, j->longest * wide);
    w->dk = tk_take_floats(&arena, j->longest * wide);
    w->dv = tk_take_floats(&arena, j->longest * wide);
    w->q_strips = tk_take_floats(&arena, BLOCK * wide);
    w->dy_strips = tk_take_floats(&arena, BLOCK * wide);
    w->dq = tk_take_floats(&arena, BLOCK * wide);
    w->weights = tk_take_floats(&arena, BLOCK * j->stride);
    w->dscores = tk_take_floats(&arena, BLOCK * j->stride);
    return arena.used;
}

/* to: (ceil(tokens / 16), dim, 16), from rows `stride` floats apart. */
static void cut_blocks(float *to, const float *from, size_t stride, size_t tokens, int dim) {
    for (size_t t = 0; t < round_up(tokens, PANEL); t++) {
        float *column = to + t / PANEL * dim * PANEL + t % PANEL;
        for (int d = 0; d < dim; d++) column[d * PANEL] = t < tokens ? from[t * stride + d] : 0;
    }
}

/* The inverse of cut_strips. */
static void join_strips(float *to, size_t stride, const float *from, size_t tokens, int dim) {
    for (size_t t = 0; t < tokens; t++)
        for (int d = 0; d < dim; d += PANEL)
            copy_floats(to + t * stride + d, from + d * tokens + t * PANEL, min_int(PANEL, dim - d));
}

static void multiply(const tk_tier *tier, tk_strip shape, tk_rows c, tk_view a, const float *b) {
    shape.c = c, shape.a = a, shape.b = b;
    tier->strip(&shape);
}

/* Queries first..first + rows of one head, in a sequence of `tokens`: fills dq, and adds to dk and dv. */
static void differentiate(const job *j, const workspace *w, const float *q, const float *dy, int head, int first,
                          int rows, int tokens) {
    const tk_op *op = j->call->op;
    const tk_tier *tier = j->call->engine->tier;
    const int dim = op->head_dim;
    const int base = tk_first_key(op, first) / PANEL * PANEL, seen = first + rows - base; /* the keys that take part */
    const size_t q_width = op->in_width, stride = j->stride;

    /* (rows, seen) = (rows, dim) (dim, seen) */
    tk_strip p = {.rows = rows, .depth = dim};
    p.strips = ceil_div(seen, PANEL), p.c_apart = PANEL, p.b_apart = dim * PANEL;
    multiply(tier, p, (tk_rows){w->weights, stride}, (tk_view){q, q_width, 1}, w->key_blocks + (size_t)base * dim);
    multiply(tier, p, (tk_rows){w->dscores, stride}, (tk_view){dy, q_width, 1}, w->value_blocks + (size_t)base * dim);
    for (int r = 0; r < rows; r++) {
        float *weights = w->weights + r * stride, *dscores = w->dscores + r * stride;
        const int position = first + r, keys = position + 1 - base, own = position + 1 - tk_first_key(op, position);
        const float sum = tier->softmax(weights, keys, own, op->factor, op->slopes ? op->slopes[head] : 0, NULL, NULL);
        tier->softmax_gradient(weights, dscores, keys, sum, op->factor);
        for (int later = keys; later < seen; later++) weights[later] = dscores[later] = 0;
    }
    tier->cut_strips(w->q_strips, q, TK_F32, q_width * sizeof(float), rows, dim);
    tier->cut_strips(w->dy_strips, dy, TK_F32, q_width * sizeof(float), rows, dim);

    /* (rows, dim) = (rows, seen) (seen, dim) */
    const size_t short_strip = rows * PANEL, long_strip = (size_t)tokens * PANEL;
    p.depth = seen, p.strips = ceil_div(dim, PANEL), p.c_apart = short_strip, p.b_apart = long_strip;
    multiply(tier, p, (tk_rows){w->dq, PANEL}, (tk_view){w->dscores, stride, 1}, w->key_strips + base * PANEL);

    /* (seen, dim) += (seen, rows) (rows, dim) */
    p.rows = seen, p.depth = rows, p.accumulate = 1, p.c_apart = long_strip, p.b_apart = short_strip;
    multiply(tier, p, (tk_rows){w->dk + base * PANEL, PANEL}, (tk_view){w->dscores, 1, stride}, w->q_strips);
    multiply(tier, p, (tk_rows){w->dv + base * PANEL, PANEL}, (tk_view){w->weights, 1, stride}, w->dy_strips);
}

static void head_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_op *op = call->op;
    const int dim = op->head_dim, sharing = op->heads / op->kv_heads;
    const int sequence = task / op->kv_heads, kv_head = task % op->kv_heads;
    const int start = j->starts[sequence], tokens = j->starts[sequence + 1] - start;
    const size_t q_width = op->in_width, k_width = op->other_width, width = op->width;
    const float *keys = tk_input(call, 1) + start * k_width + kv_head * dim;
    const float *values = tk_input(call, 2) + start * k_width + kv_head * dim;
    float *out = tk_output(call) + start * width;

    workspace w;
    lay_out(j, &w, tk_scratch(call->engine, thread, j->scratch_bytes));
    cut_blocks(w.key_blocks, keys, k_width, tokens, dim);
    cut_blocks(w.value_blocks, values, k_width, tokens, dim);
    call->engine->tier->cut_strips(w.key_strips, keys, TK_F32, k_width * sizeof(float), tokens, dim);
    zero_floats(w.dk, tokens * round_up(dim, PANEL));
    zero_floats(w.dv, tokens * round_up(dim, PANEL));

    for (int head = kv_head * sharing; head < (kv_head + 1) * sharing; head++) {
        for (int first = 0; first < tokens; first += BLOCK) {
            const int rows = min_int(BLOCK, tokens - first);
            const size_t at = (start + first) * q_width + head * dim;
            differentiate(j, &w, tk_input(call, 0) + at, tk_input(call, 3) + at, head, first, rows, tokens);
            join_strips(out + first * width + head * dim, width, w.dq, rows, dim);
        }
    }
    join_strips(out + q_width + kv_head * dim, width, w.dk, tokens, dim);
    join_strips(out + q_width + k_width + kv_head * dim, width, w.dv, tokens, dim);
}

void tk_attend_gradient(const tk_call *call) {
    const int longest = tk_longest_sequence(call->step);
    int *starts = tk_shared(call->engine, (call->rows + 1) * sizeof(int));
    job j = {.call = call, .starts = starts, .longest = round_up(longest, PANEL), .stride = tk_score_stride(longest)};
    j.scratch_bytes = lay_out(&j, &(workspace){0}, NULL);
    if (!starts || !tk_reserve_scratch(call->engine, j.scratch_bytes)) return;
    tk_parallel(call->engine, tk_find_sequences(call->step, starts) * call->op->kv_heads, head_task, &j);
}
