/* Gradients of vectors and tables. Threads share out the columns, so rows are always added in order. */
#include "engine.h"

typedef struct {
    const tk_call *call;
    int parts;
} job;

static void columns_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_op *op = call->op;
    const int width = op->in_width, strips = ceil_div(width, PANEL), first = PANEL * tk_share(strips, task, j->parts);
    const int count = min_int(PANEL * tk_share(strips, task + 1, j->parts), width) - first;
    const int32_t *indices = op->kind == TK_SUM_ROWS ? NULL : op->mode ? call->step->positions : call->step->ids;
    const float *x = tk_buffer(call, op->in[0]), *other = tk_buffer(call, op->in[1]);
    (void)thread;
    for (size_t row = 0, at = first; row < (size_t)call->rows; row++, at += width)
        call->engine->tier->add_product(op->state + (indices ? (size_t)indices[row] * width : 0) + first, x + at, other ? other + at : NULL, count);
}

void tk_sum_rows(const tk_call *call) {
    int worthwhile = tk_task_count(call->engine, ceil_div(call->op->in_width, PANEL), 4 * call->rows);
    job j = {call, min_int(worthwhile, call->engine->threads)};
    tk_parallel(call->engine, j.parts, columns_task, &j);
}
