/* Float weights times float inputs, straight from the stored rows. */
#include "engine.h"

enum { DENSE_BYTES = 160 * 1024 }; /* weights that stay in L2 while all tokens pass */

static void multiply_panels(const void *context, int first, int end, int thread) {
    const tk_call *call = context;
    const tk_matrix *w = call->op->matrix;
    const int end_row = min_int(end * PANEL, w->rows);
    const int block = max_int(1, (int)(DENSE_BYTES / w->row_bytes / DENSE_ROWS)) * DENSE_ROWS;
    tk_tile tile = {.end_token = call->rows, .bias = call->op->bias, .y = tk_output(call)};
    for (tile.first_row = first * PANEL; tile.first_row < end_row; tile.first_row += block) {
        tile.end_row = min_int(tile.first_row + block, end_row);
        call->engine->tier->dense(w, tk_input(call, 0), &tile);
    }
}

void tk_matmul_dense(const tk_call *call) {
    const size_t cycles = (size_t)call->op->in_width * (3 + call->rows);
    tk_share_out(call->engine, ceil_div(call->op->width, PANEL), cycles, multiply_panels, call);
}
