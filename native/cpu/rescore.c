/* Replaces each token's best coarse scores by exact ones. */
#include "engine.h"

/* Rows read and multiplied at a time. */
enum { BATCH = 4 };

typedef struct {
    float score;
    int row;
} candidate;

typedef struct {
    const tk_call *call;
    candidate *best; /* (tokens, keep) */
    int keep, parts;
} job;

/* Puts `item` in the place of heap[i] and restores the order, lowest score first. */
static void sift(candidate *heap, int count, int i, candidate item) {
    for (int child; (child = 2 * i + 1) < count; i = child) {
        child += child + 1 < count && heap[child + 1].score < heap[child].score;
        if (!(heap[child].score < item.score)) break;
        heap[i] = heap[child];
    }
    heap[i] = item;
}

static void choose_task(const void *context, int token, int thread) {
    const job *j = context;
    const int keep = j->keep, width = j->call->op->width;
    const float *scores = tk_buffer(j->call, j->call->op->in[1]) + (size_t)token * width;
    candidate *heap = j->best + (size_t)token * keep;
    (void)thread;
    memcpy(tk_buffer(j->call, j->call->op->out) + (size_t)token * width, scores, width * sizeof(float));
    for (int i = keep - 1; i >= 0; i--) sift(heap, keep, i, (candidate){scores[i], i});
    for (int i = keep; i < width; i++)
        if (scores[i] > heap[0].score) sift(heap, keep, 0, (candidate){scores[i], i});
}

static void score_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_op *op = call->op;
    int token = task / j->parts, part = task % j->parts, end = tk_share(j->keep, part + 1, j->parts);
    const candidate *best = j->best + (size_t)token * j->keep;
    char *rows = tk_scratch(call->engine, thread);
    tk_matrix batch = *op->matrix;
    batch.data = rows;
    for (int i = tk_share(j->keep, part, j->parts); i < end; i += BATCH) {
        float exact[BATCH];
        batch.rows = min_int(BATCH, end - i);
        for (int r = 0; r < batch.rows; r++) tk_read_row(call->engine, op->matrix, best[i + r].row, rows + r * batch.row_bytes);
        const float *x = tk_buffer(call, op->in[0]) + (size_t)token * op->in_width;
        call->engine->tier->dense(&batch, x, &(tk_tile){0, batch.rows, 0, 1, NULL, exact});
        for (int r = 0; r < batch.rows; r++) tk_buffer(call, op->out)[(size_t)token * op->width + best[i + r].row] = exact[r];
    }
}

void tk_rescore(const tk_call *call) {
    tk_engine *engine = call->engine;
    job j = {call, NULL, min_int(call->op->mode, call->op->width), 0};
    if (!tk_reserve(engine, (size_t)call->rows * j.keep * sizeof(candidate), BATCH * call->op->matrix->row_bytes)) return;
    j.best = (candidate *)engine->shared.data;
    j.parts = tk_task_count(engine, j.keep, 2000 + call->op->in_width);
    tk_parallel(engine, call->rows, choose_task, &j);
    tk_parallel(engine, call->rows * j.parts, score_task, &j);
}
