/* Products on float inputs. */
#include "engine.h"

enum {
    DENSE_BYTES = 160 * 1024, /* weights that stay in L2 while all tokens pass */
    CHUNK = 256,              /* unpacked weights, CHUNK x 16 floats, stay in L1 */
    TOKEN_BLOCK = 96,
};

typedef struct {
    const tk_call *call;
    int strips, parts; /* the output's columns in strips of 16, and the tasks they are cut into */
} job;

static void dense_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_matrix *w = call->op->matrix;
    int end = min_int(tk_share(j->strips, task + 1, j->parts) * PANEL, w->rows);
    int block = max_int(1, (int)(DENSE_BYTES / w->row_bytes / 4)) * 4;
    (void)thread;
    for (int row = tk_share(j->strips, task, j->parts) * PANEL; row < end; row += block) {
        tk_tile tile = {row, min_int(row + block, end), 0, call->rows, call->op->vectors[0], tk_buffer(call, call->op->out)};
        call->engine->tier->dense(w, tk_buffer(call, call->op->in[0]), &tile);
    }
}

/* Unpacks integer weights a chunk at a time, and multiplies a block of tokens by each. */
static void unpacked_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_op *op = call->op;
    const tk_tier *tier = call->engine->tier;
    const tk_target *target = op->targets;
    int part = task % j->parts, token = task / j->parts * TOKEN_BLOCK, tokens = min_int(TOKEN_BLOCK, call->rows - token);
    const float *x = tk_buffer(call, op->in[0]) + (size_t)token * op->in_width;
    float *y = tk_buffer(call, op->out) + (size_t)token * op->width;
    float *weights = tk_scratch(call->engine, thread), *sums = weights + CHUNK * PANEL;

    for (int strip = tk_share(j->strips, part, j->parts); strip < tk_share(j->strips, part + 1, j->parts); strip++) {
        for (int k = 0; k < op->in_width; k += CHUNK) {
            int depth = min_int(CHUNK, op->in_width - k), end = k + (int)round_up(depth, PANEL);
            if (op->kind == TK_MATMUL_TRANSPOSED) tier->unpack_rows(weights, target->panels, strip * PANEL, k / PANEL, end / PANEL);
            else tier->unpack(weights, target->panels, strip, k, end);
            tier->strip(&(tk_strip){sums, x + k, weights, PANEL, op->in_width, tokens, depth, TK_F32, k > 0});
        }
        int col = strip * PANEL, count = min_int(PANEL, op->width - col);
        for (int t = 0; t < tokens; t++)
            for (int i = 0; i < count; i++)
                y[(size_t)t * op->width + col + i] = sums[t * PANEL + i] + (target->bias ? target->bias[col + i] : 0);
    }
}

static job plan(const tk_call *call) {
    int strips = ceil_div(call->op->width, PANEL);
    size_t cycles = (size_t)call->op->in_width * (3 + min_int(call->rows, TOKEN_BLOCK));
    return (job){call, strips, tk_task_count(call->engine, strips, cycles)};
}

void tk_matmul_dense(const tk_call *call) {
    job j = plan(call);
    tk_parallel(call->engine, j.parts, dense_task, &j);
}

void tk_matmul_unpacked(const tk_call *call) {
    job j = plan(call);
    if (tk_reserve(call->engine, 0, (CHUNK + TOKEN_BLOCK) * PANEL * sizeof(float)))
        tk_parallel(call->engine, j.parts * ceil_div(call->rows, TOKEN_BLOCK), unpacked_task, &j);
}
