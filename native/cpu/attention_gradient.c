/* Attention's backward pass. A task is one key-value head of one whole sequence, whose weights it
 * computes again a block of queries at a time. The result's columns are dq, then dk, then dv. */
#include "engine.h"

enum { BLOCK = 48 };

typedef struct {
    const tk_call *call;
    const int *starts; /* of each sequence, and the end of the last */
    size_t longest, stride, wide; /* tokens rounded up to 16; floats per row of scores; head_dim rounded up */
} job;

/* to: (ceil(tokens / 16), dim, 16), from rows `stride` floats apart. */
static void cut_blocks(float *to, const float *from, size_t stride, int tokens, int dim) {
    for (size_t t = 0; t < round_up(tokens, PANEL); t++)
        for (int d = 0; d < dim; d++) to[(t / PANEL * dim + d) * PANEL + t % PANEL] = t < (size_t)tokens ? from[t * stride + d] : 0;
}

/* The inverse of cut_strips. */
static void join_strips(float *to, size_t stride, const float *from, int tokens, int dim) {
    for (int t = 0; t < tokens; t++)
        for (int d = 0; d < dim; d += PANEL) memcpy(to + t * stride + d, from + (size_t)d * tokens + t * PANEL, min_int(PANEL, dim - d) * sizeof(float));
}

static void head_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_op *op = call->op;
    const tk_tier *tier = call->engine->tier;
    const int dim = op->head_dim, sharing = op->heads / op->kv_heads, kv_head = task % op->kv_heads;
    const size_t start = j->starts[task / op->kv_heads], q_width = op->in_width, k_width = op->other_width, stride = j->stride;
    const int tokens = j->starts[task / op->kv_heads + 1] - (int)start;
    const float *keys = tk_buffer(call, op->in[1]) + start * k_width + kv_head * dim;
    const float *values = tk_buffer(call, op->in[2]) + start * k_width + kv_head * dim;
    float *out = tk_buffer(call, op->out) + start * op->width;

    const size_t whole = j->longest * j->wide, some = BLOCK * j->wide;
    float *key_blocks = tk_scratch(call->engine, thread), *value_blocks = key_blocks + whole, *key_strips = value_blocks + whole;
    float *dk = key_strips + whole, *dv = dk + whole, *q_strips = dv + whole, *dy_strips = q_strips + some, *dq = dy_strips + some;
    float *weights = dq + some, *scores = weights + BLOCK * stride; /* (BLOCK, keys): the weights, and the scores' gradient */
    cut_blocks(key_blocks, keys, k_width, tokens, dim);
    cut_blocks(value_blocks, values, k_width, tokens, dim);
    tier->cut_strips(key_strips, keys, TK_F32, k_width * sizeof(float), tokens, dim);
    memset(dk, 0, 2 * whole * sizeof(float));

    for (int head = kv_head * sharing; head < (kv_head + 1) * sharing; head++) {
        for (int first = 0; first < tokens; first += BLOCK) {
            const int rows = min_int(BLOCK, tokens - first), seen = first + rows;
            const size_t at = (start + first) * q_width + head * dim;
            const float *q = tk_buffer(call, op->in[0]) + at, *dy = tk_buffer(call, op->in[3]) + at;
            tier->cut_strips(q_strips, q, TK_F32, q_width * sizeof(float), rows, dim);
            tier->cut_strips(dy_strips, dy, TK_F32, q_width * sizeof(float), rows, dim);
            for (int key = 0; key < seen; key += PANEL) {
                tier->strip(&(tk_strip){weights + key, q, key_blocks + (size_t)key * dim, stride, q_width, 1, rows, dim, TK_F32, 0});
                tier->strip(&(tk_strip){scores + key, dy, value_blocks + (size_t)key * dim, stride, q_width, 1, rows, dim, TK_F32, 0});
            }
            for (int r = 0; r < rows; r++) {
                float *weight = weights + r * stride, *score = scores + r * stride;
                const int n = first + r + 1;
                float sum = tier->softmax(weight, n, op->number, op->vectors[0] ? op->vectors[0][head] : 0, NULL, NULL);
                tier->softmax_gradient(weight, score, n, sum, op->number);
                for (int later = n; later < seen; later++) weight[later] = score[later] = 0;
            }
            for (size_t d = 0; d < (size_t)dim; d += PANEL) {
                tier->strip(&(tk_strip){dq + d * rows, scores, key_strips + d * tokens, PANEL, stride, 1, rows, seen, TK_F32, 0});
                tier->strip(&(tk_strip){dk + d * tokens, scores, q_strips + d * rows, PANEL, 1, stride, seen, rows, TK_F32, 1});
                tier->strip(&(tk_strip){dv + d * tokens, weights, dy_strips + d * rows, PANEL, 1, stride, seen, rows, TK_F32, 1});
            }
            join_strips(out + (size_t)first * op->width + head * dim, op->width, dq, rows, dim);
        }
    }
    join_strips(out + q_width + kv_head * dim, op->width, dk, tokens, dim);
    join_strips(out + q_width + k_width + kv_head * dim, op->width, dv, tokens, dim);
}

void tk_attend_gradient(const tk_call *call) {
    int longest = 0, sequences = 0;
    for (int t = 0; t < call->rows; t++) longest = max_int(longest, call->step->positions[t] + 1);
    job j = {call, NULL, round_up(longest, PANEL), round_up(longest, 2 * PANEL) + PANEL, round_up(call->op->head_dim, PANEL)};
    size_t floats = (5 * j.longest + 3 * BLOCK) * j.wide + 2 * BLOCK * j.stride;
    if (!tk_reserve(call->engine, (call->rows + 1) * sizeof(int), floats * sizeof(float))) return;
    int *starts = (int *)call->engine->shared.data;
    for (int t = 0; t < call->rows; t++)
        if (call->step->positions[t] == 0) starts[sequences++] = t;
    starts[sequences] = call->rows;
    j.starts = starts;
    tk_parallel(call->engine, sequences * call->op->kv_heads, head_task, &j);
}
