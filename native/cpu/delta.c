/* The gated delta rule. A task is one value head of one sequence. */
#include "delta.h"

enum { BLOCK = 64 }; /* tokens that are prepared together */

typedef struct {
    const tk_call *call;
    int *firsts; /* each sequence's first token */
    int *next;   /* for each token, the next of its sequence, or -1 */
    size_t scratch_bytes;
} job;

/* Runs up to BLOCK tokens of a sequence from `token` on, and returns the next. */
static int run_block(const job *j, int token, int head, float *scratch) {
    const tk_call *call = j->call;
    const tk_op *op = call->op;
    const int dim = op->head_dim, size = dim * op->value_dim;
    const delta_columns at = columns_of(op, head);
    float *state = tk_recurrent_state(call, token) + (size_t)head * size;
    if (call->step->positions[token] == 0) zero_floats(state, size);

    float *queries = scratch, *keys = scratch + BLOCK * dim, keep[BLOCK], beta[BLOCK], *results[BLOCK];
    const float *values[BLOCK];
    int t = 0;
    do {
        const float *x = tk_input(call, 0) + (size_t)token * op->in_width;
        if (token + 2 < call->rows) { /* rows are too far apart for the processor to guess */
            for (int i = 0; i < dim; i += PANEL) {
                __builtin_prefetch(x + 2 * op->in_width + at.query + i);
                __builtin_prefetch(x + 2 * op->in_width + at.key + i);
            }
        }
        const delta_gates gates = prepare(call, token, head, queries + t * dim, keys + t * dim);
        keep[t] = gates.keep;
        beta[t] = gates.beta;
        values[t] = x + at.value;
        results[t] = tk_output(call) + (size_t)token * op->width + head * op->value_dim;
        token = j->next[token];
    } while (++t < BLOCK && token >= 0 && call->step->positions[token] > 0);
    call->engine->tier->delta(state, &(tk_delta){t, dim, op->value_dim, queries, keys, keep, beta, values, results});
    return token;
}

static void heads_task(const void *context, int first, int end, int thread) {
    const job *j = context;
    const int heads = j->call->op->heads;
    float *scratch = tk_scratch(j->call->engine, thread, j->scratch_bytes);
    for (int item = first; item < end; item++)
        for (int token = j->firsts[item / heads]; token >= 0;) token = run_block(j, token, item % heads, scratch);
}

void tk_delta_rule(const tk_call *call) {
    const tk_op *op = call->op;
    const int tokens = call->rows, slots = call->step->cache->whole.slots;
    job j = {.call = call, .scratch_bytes = 2 * BLOCK * op->head_dim * sizeof(float)};
    j.firsts = tk_shared(call->engine, ((size_t)slots + tokens) * sizeof(int));
    if (!tokens || !j.firsts || !tk_reserve_scratch(call->engine, j.scratch_bytes)) return;
    j.next = j.firsts + slots;

    for (int slot = 0; slot < slots; slot++) j.firsts[slot] = -1;
    for (int token = tokens - 1; token >= 0; token--) {
        int *first = &j.firsts[call->step->slots[token]];
        j.next[token] = *first;
        *first = token;
    }
    int sequences = 0;
    for (int slot = 0; slot < slots; slot++)
        if (j.firsts[slot] >= 0) j.firsts[sequences++] = j.firsts[slot];

    const size_t cycles = (size_t)op->head_dim * op->value_dim * (4 + tokens / sequences) / 4;
    tk_share_out(call->engine, sequences * op->heads, cycles, heads_task, &j);
}
