/* Float weights times float inputs, straight from the stored rows. */
#include "engine.h"

enum { DENSE_BYTES = 160 * 1024 }; /* weights that stay in L2 while all tokens pass */

typedef struct {
    const tk_call *call;
    int first_row; /* of the slab */
} job;

static void multiply_panels(const void *context, int first, int end, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_matrix *w = call->op->matrix;
    const int end_row = min_int(j->first_row + end * PANEL, w->rows);
    const int block = max_int(1, (int)(DENSE_BYTES / w->row_bytes / DENSE_ROWS)) * DENSE_ROWS;
    tk_tile tile = {.end_token = call->rows, .bias = call->op->bias, .y = tk_output(call)};
    for (tile.first_row = j->first_row + first * PANEL; tile.first_row < end_row; tile.first_row += block) {
        tile.end_row = min_int(tile.first_row + block, end_row);
        call->engine->tier->dense(w, tk_input(call, 0), &tile);
    }
}

void tk_matmul_dense(const tk_call *call) {
    const size_t cycles = (size_t)call->op->in_width * (3 + call->rows);
    for (int first = 0, rows; first < call->op->width; first += rows) {
        rows = min_int(tk_slab_rows(call->op), call->op->width - first);
        tk_share_out(call->engine, ceil_div(rows, PANEL), cycles, multiply_panels, &(job){call, first});
        tk_release_slab(call->op, first, rows);
    }
}
