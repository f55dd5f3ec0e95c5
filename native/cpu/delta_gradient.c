/* The delta rule's backward pass. A task is one key head of one whole sequence, with the value heads that it serves.
 *
 * No state is stored. With u = beta (v - keep S^T k), a token does S = keep S + outer(k, u). A first pass forwards
 * finds each u, a pass backwards carries the gradient D of S, and a second pass forwards adds what needs both S and dv.
 * The gradient of log(keep) follows from the others: it is the sum, over this and all later tokens, of q.dq - v.dv. */
#include "delta.h"

typedef struct {
    const tk_call *call;
    const int *starts; /* of each sequence, and the end of the last */
    size_t longest, scratch_bytes;
} job;

/* One value head of one sequence. */
typedef struct {
    const tk_call *call;
    int start, tokens, head;
    delta_gates *gates;
    float *q, *k, *dq, *dk;   /* (tokens, key_dim), normalised */
    float *error, *u;         /* (tokens, value_dim); error = v - keep S^T k */
    float *matrix;            /* (key_dim, value_dim): S or D */
    float *by_key, *by_value; /* (key_dim) and (value_dim) */
} workspace;

static size_t lay_out(const job *j, workspace *w, char *memory) {
    const size_t keys = j->call->op->head_dim, values = j->call->op->value_dim;
    tk_arena arena = {.start = memory};
    w->gates = tk_take(&arena, j->longest * sizeof *w->gates);
    w->q = tk_take_floats(&arena, j->longest * keys);
    w->k = tk_take_floats(&arena, j->longest * keys);
    w->dq = tk_take_floats(&arena, j->longest * keys);
    w->dk = tk_take_floats(&arena, j->longest * keys);
    w->error = tk_take_floats(&arena, j->longest * values);
    w->u = tk_take_floats(&arena, j->longest * values);
    w->matrix = tk_take_floats(&arena, keys * values);
    w->by_key = tk_take_floats(&arena, keys);
    w->by_value = tk_take_floats(&arena, values);
    return arena.used;
}

/* Token t's rows of x, of dy for this head, and of the result: dx, and then three gradients for each head. */
static const float *x_row(const workspace *w, size_t t) {
    return tk_input(w->call, 0) + (w->start + t) * w->call->op->in_width;
}

static const float *dy_row(const workspace *w, size_t t) {
    return tk_input(w->call, 3) + ((w->start + t) * w->call->op->heads + w->head) * w->call->op->value_dim;
}

static float *result_row(const workspace *w, size_t t) {
    return tk_output(w->call) + (w->start + t) * w->call->op->width;
}
static float *dv_row(const workspace *w, size_t t) { return result_row(w, t) + columns_of(w->call->op, w->head).value; }

static void clear_matrix(const workspace *w) { zero_floats(w->matrix, w->call->op->head_dim * w->call->op->value_dim); }

static void update(const workspace *w, tk_rank_one change) {
    change.matrix = w->matrix, change.rows = w->call->op->head_dim, change.cols = w->call->op->value_dim;
    w->call->engine->tier->rank_one(&change);
}

/* Finds error, u and dq. */
static void first_pass(const workspace *w) {
    const size_t keys = w->call->op->head_dim, values = w->call->op->value_dim;
    float *recalled = zero_floats(w->by_value, values);
    clear_matrix(w);
    for (int t = 0; t < w->tokens; t++) {
        const float *v = x_row(w, t) + columns_of(w->call->op, w->head).value, keep = w->gates[t].keep;
        float *error = w->error + t * values, *u = w->u + t * values;
        for (size_t i = 0; i < values; i++) error[i] = v[i] - keep * recalled[i];
        scale_floats(u, error, values, w->gates[t].beta);
        tk_rank_one change = {.keep = keep, .down = w->k + t * keys, .across = u};
        change.left = t + 1 < w->tokens ? w->k + (t + 1) * keys : NULL, change.left_product = recalled;
        change.right = dy_row(w, t), change.right_product = w->dq + t * keys;
        update(w, change);
    }
}

/* Finds dv, the gradients of the gates, and the part of dk that comes from writing under the key. */
static void backward_pass(const workspace *w) {
    const tk_op *op = w->call->op;
    const size_t keys = op->head_dim, values = op->value_dim;
    double d_log_keep = 0;
    float *du = w->by_value;
    clear_matrix(w);
    for (int t = w->tokens - 1; t >= 0; t--) {
        const delta_gates gates = w->gates[t];
        const float *q = w->q + t * keys, *k = w->k + t * keys;
        tk_rank_one change = {.keep = t + 1 < w->tokens ? w->gates[t + 1].keep : 0, .down = q, .across = dy_row(w, t)};
        change.left = k, change.left_product = du;
        change.right = w->u + t * values, change.right_product = w->dk + t * keys;
        update(w, change);
        float *dv = dv_row(w, t);
        scale_floats(dv, du, values, gates.beta);
        scale_floats(w->by_key, k, keys, -1);
        update(w, (tk_rank_one){.keep = 1, .down = w->by_key, .across = dv});

        const float *v = x_row(w, t) + columns_of(op, w->head).value;
        const float decay = tk_input(w->call, 1)[(size_t)(w->start + t) * op->heads + w->head];
        d_log_keep += dot_product(q, w->dq + t * keys, keys) - dot_product(v, dv, values);
        if (t == 0 || gates.keep < 1e-7f) d_log_keep = 0; /* nothing is kept, and the sum is only rounding errors */
        float *by_gates = result_row(w, t) + op->in_width + w->head;
        by_gates[0] = (float)-d_log_keep * expf(op->log_rate[w->head]) * sigmoid_of(decay);
        by_gates[op->heads] = dot_product(du, w->error + t * values, values) * gates.beta * (1 - gates.beta);
        by_gates[2 * op->heads] = (float)d_log_keep * gates.log_keep;
    }
}

/* Adds the part of dk that comes from reading under the key. */
static void second_pass(const workspace *w) {
    const size_t keys = w->call->op->head_dim, values = w->call->op->value_dim;
    clear_matrix(w);
    for (int t = 1; t < w->tokens; t++) {
        tk_rank_one change = {.keep = w->gates[t - 1].keep, .down = w->k + (t - 1) * keys};
        change.across = w->u + (t - 1) * values;
        change.right = dv_row(w, t), change.right_product = w->by_key;
        update(w, change);
        for (size_t i = 0; i < keys; i++) w->dk[t * keys + i] -= w->gates[t].keep * w->by_key[i];
    }
}

/* Adds to dx the gradient of x, where `gradient` is that of factor * x / length(x). */
static void add_before_norm(const tk_tier *tier, float *dx, const float *x, const float *gradient, int n,
                            float factor) {
    const float length = length_of(tier, x, n), along = dot_product(x, gradient, n) / (length * length);
    for (int i = 0; i < n; i++) dx[i] += (gradient[i] - x[i] * along) * (factor / length);
}

static void key_head_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_op *op = call->op;
    const int sequence = task / op->kv_heads, sharing = op->heads / op->kv_heads, first = task % op->kv_heads * sharing;
    const size_t dim = op->head_dim;
    const delta_columns at = columns_of(op, first);
    workspace w = {.call = call, .start = j->starts[sequence], .tokens = j->starts[sequence + 1] - j->starts[sequence]};
    lay_out(j, &w, tk_scratch(call->engine, thread, j->scratch_bytes));
    for (int t = 0; t < w.tokens; t++) {
        zero_floats(result_row(&w, t) + at.query, dim);
        zero_floats(result_row(&w, t) + at.key, dim);
    }
    for (w.head = first; w.head < first + sharing; w.head++) {
        for (int t = 0; t < w.tokens; t++)
            w.gates[t] = prepare(call, w.start + t, w.head, w.q + t * dim, w.k + t * dim);
        first_pass(&w);
        backward_pass(&w);
        second_pass(&w);
        for (int t = 0; t < w.tokens; t++) {
            const float *x = x_row(&w, t);
            float *dx = result_row(&w, t);
            add_before_norm(call->engine->tier, dx + at.query, x + at.query, w.dq + t * dim, dim, 1 / sqrtf(dim));
            add_before_norm(call->engine->tier, dx + at.key, x + at.key, w.dk + t * dim, dim, 1);
        }
    }
}

void tk_delta_rule_gradient(const tk_call *call) {
    int *starts = tk_shared(call->engine, (call->rows + 1) * sizeof(int));
    job j = {.call = call, .starts = starts, .longest = tk_longest_sequence(call->step)};
    j.scratch_bytes = lay_out(&j, &(workspace){0}, NULL);
    if (!starts || !tk_reserve_scratch(call->engine, j.scratch_bytes)) return;
    tk_parallel(call->engine, tk_find_sequences(call->step, starts) * call->op->kv_heads, key_head_task, &j);
}
