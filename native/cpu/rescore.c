/* Replaces each token's best coarse scores by exact ones. */
#include "engine.h"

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

/* Copies a token's coarse scores, and finds the best. */
static void choose_task(const void *context, int token, int thread) {
    const job *j = context;
    const int keep = j->keep, width = j->call->op->width;
    const float *scores = tk_input(j->call, 1) + (size_t)token * width;
    candidate *heap = j->best + (size_t)token * keep;
    copy_floats(tk_output(j->call) + (size_t)token * width, scores, width);
    for (int i = keep - 1; i >= 0; i--) sift(heap, keep, i, (candidate){scores[i], i});
    for (int i = keep; i < width; i++)
        if (scores[i] > heap[0].score) sift(heap, keep, 0, (candidate){scores[i], i});
}

/* Scores a part of one token's candidates, reading their rows into a small matrix. */
static void score_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_matrix *head = call->op->matrix;
    const size_t token = task / j->parts;
    const int part = task % j->parts, end = tk_share(j->keep, part + 1, j->parts);
    const candidate *best = j->best + token * j->keep;
    const float *x = tk_input(call, 0) + token * head->cols;
    float *y = tk_output(call) + token * head->rows, exact[DENSE_ROWS];
    char *rows = tk_scratch(call->engine, thread, DENSE_ROWS * head->row_bytes);
    tk_matrix batch = *head;
    batch.data = rows;
    for (int i = tk_share(j->keep, part, j->parts); i < end; i += DENSE_ROWS) {
        batch.rows = min_int(DENSE_ROWS, end - i);
        for (int r = 0; r < batch.rows; r++)
            tk_read_row(call->engine, head, best[i + r].row, rows + r * batch.row_bytes);
        call->engine->tier->dense(&batch, x, &(tk_tile){.end_row = batch.rows, .end_token = 1, .y = exact});
        for (int r = 0; r < batch.rows; r++) y[best[i + r].row] = exact[r];
    }
}

void tk_rescore(const tk_call *call) {
    enum { READ_CYCLES = 2000 }; /* of a system call */
    tk_engine *engine = call->engine;
    job j = {.call = call, .keep = min_int(call->op->keep, call->op->width)};
    j.best = tk_shared(engine, (size_t)call->rows * j.keep * sizeof(candidate));
    if (!j.best || !tk_reserve_scratch(engine, DENSE_ROWS * call->op->matrix->row_bytes)) return;
    j.parts = tk_task_count(engine, j.keep, READ_CYCLES + call->op->in_width);
    tk_parallel(engine, call->rows, choose_task, &j);
    tk_parallel(engine, call->rows * j.parts, score_task, &j);
}
