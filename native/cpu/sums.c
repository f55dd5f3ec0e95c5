/* Gradients of vectors and tables. Threads share out the columns, so rows are always added in order. */
#include "engine.h"

static void add_strips(const void *context, int first, int end, int thread) {
    const tk_call *call = context;
    const tk_op *op = call->op;
    const int width = op->in_width, col = first * PANEL, count = min_int(end * PANEL, width) - col;
    const int32_t *indices = op->by_position ? call->step->positions : call->step->ids;
    const float *dy = tk_input(call, 0), *x = tk_input(call, 1);
    for (size_t row = 0, at = col; row < (size_t)call->rows; row++, at += width) {
        float *sums = op->gradient + (op->kind == TK_GATHER_GRADIENT ? (size_t)indices[row] * width : 0);
        call->engine->tier->add_product(sums + col, dy + at, x ? x + at : NULL, count);
    }
}

void tk_sum_rows(const tk_call *call) {
    tk_engine *engine = call->engine;
    const int strips = ceil_div(call->op->in_width, PANEL);
    const int worthwhile = tk_task_count(engine, strips, 4 * (size_t)call->rows);
    tk_split(engine, strips, min_int(worthwhile, engine->threads), add_strips, call);
}
