/* Float weights times float inputs, straight from the stored rows. */
#include "engine.h"

enum { DENSE_BYTES = 160 * 1024 }; /* weights that stay in L2 while all tokens pass */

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

void tk_matmul_dense(const tk_call *call) {
    int strips = ceil_div(call->op->width, PANEL);
    job j = {call, strips, tk_task_count(call->engine, strips, (size_t)call->op->in_width * (3 + call->rows))};
    tk_parallel(call->engine, j.parts, dense_task, &j);
}
