/* Replaces each token's best coarse scores by exact ones.
 *
 * A sample of the scores gives a bar that about three times as many reach as are wanted. The threads list those, and
 * only that short list is searched for the best. */
#include "engine.h"

enum { STRIDE = 61 }; /* of the sample. A prime does not fall in step with any pattern in a vocabulary */

typedef struct {
    const tk_call *call;
    int keep;
    int parts;     /* tasks for each token, in the current stage */
    int32_t *bars; /* (tokens) */
    int *rows;     /* (tokens, width): each part lists its candidates from its first row on. At last, the best */
    int *counts;   /* (tokens, parts): of those lists */
} job;

static size_t lay_out(job *j, char *memory) {
    const size_t tokens = j->call->rows;
    tk_arena arena = {.start = memory};
    j->bars = tk_take(&arena, tokens * sizeof *j->bars);
    j->rows = tk_take(&arena, tokens * j->call->op->width * sizeof *j->rows);
    j->counts = tk_take(&arena, tokens * j->parts * sizeof *j->counts);
    return arena.used;
}

static const float *scores_of(const job *j, size_t token) { return tk_input(j->call, 1) + token * j->call->op->width; }

static void bar_task(const void *context, int token, int thread) {
    const job *j = context;
    const int width = j->call->op->width, place = 2 * j->keep / STRIDE + 8;
    int32_t *sample = tk_scratch(j->call->engine, thread, width * sizeof *sample);
    j->bars[token] = tk_largest_sampled(scores_of(j, token), width, STRIDE, place, sample);
}

/* Copies a part of a token's coarse scores, and lists those that reach its bar. */
static void list_task(const void *context, int task, int thread) {
    const job *j = context;
    const size_t token = task / j->parts, width = j->call->op->width;
    const int part = task % j->parts, first = tk_share(width, part, j->parts),
              end = tk_share(width, part + 1, j->parts);
    copy_floats(tk_output(j->call) + token * width + first, scores_of(j, token) + first, end - first);
    j->counts[task] =
        tk_list_reaching(j->rows + token * width + first, scores_of(j, token), first, end, j->bars[token]);
}

/* Leaves a token's best rows at the start of its list. Of equal scores, the first rows win. */
static void choose_task(const void *context, int token, int thread) {
    const job *j = context;
    const int width = j->call->op->width;
    const float *scores = scores_of(j, token);
    int *rows = j->rows + (size_t)token * width, count = 0;
    for (int part = 0; part < j->parts; part++) {
        const int listed = j->counts[token * j->parts + part];
        memmove(rows + count, rows + tk_share(width, part, j->parts), listed * sizeof *rows);
        count += listed;
    }
    if (count < j->keep) count = tk_list_reaching(rows, scores, 0, width, INT32_MIN); /* the sample misled */

    int32_t *ranks = tk_scratch(j->call->engine, thread, width * sizeof *ranks);
    for (int i = 0; i < count; i++) ranks[i] = rank_of(scores[rows[i]]);
    const int32_t last = tk_largest(ranks, count, j->keep);
    int ties = j->keep, kept = 0;
    for (int i = 0; i < count; i++) ties -= ranks[i] > last;
    for (int i = 0; i < count; i++) {
        rows[kept] = rows[i];
        kept += ranks[i] == last ? ties-- > 0 : ranks[i] > last;
    }
}

/* Scores a part of one token's best rows, reading them into a small matrix. */
static void score_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_matrix *head = call->op->matrix;
    const size_t token = task / j->parts;
    const int part = task % j->parts, end = tk_share(j->keep, part + 1, j->parts);
    const int *best = j->rows + token * head->rows;
    const float *x = tk_input(call, 0) + token * head->cols;
    float *y = tk_output(call) + token * head->rows, exact[DENSE_ROWS];
    char *rows = tk_scratch(call->engine, thread, DENSE_ROWS * head->row_bytes);
    tk_matrix batch = *head;
    batch.data = rows;
    for (int i = tk_share(j->keep, part, j->parts); i < end; i += DENSE_ROWS) {
        batch.rows = min_int(DENSE_ROWS, end - i);
        for (int r = 0; r < batch.rows; r++) tk_read_row(call->engine, head, best[i + r], rows + r * batch.row_bytes);
        call->engine->tier->dense(&batch, x, &(tk_tile){.end_row = batch.rows, .end_token = 1, .y = exact});
        for (int r = 0; r < batch.rows; r++) y[best[i + r]] = exact[r];
    }
}

void tk_rescore(const tk_call *call) {
    enum { READ_CYCLES = 2000 }; /* of a system call */
    tk_engine *engine = call->engine;
    const tk_op *op = call->op;
    job j = {.call = call, .keep = min_int(op->keep, op->width), .parts = tk_task_count(engine, op->width, 2)};
    char *memory = tk_shared(engine, lay_out(&j, NULL));
    if (!memory || !tk_reserve_scratch(engine, op->width * sizeof(int32_t))) return;
    if (!tk_reserve_scratch(engine, DENSE_ROWS * op->matrix->row_bytes)) return;
    lay_out(&j, memory);

    tk_parallel(engine, call->rows, bar_task, &j);
    tk_parallel(engine, call->rows * j.parts, list_task, &j);
    tk_parallel(engine, call->rows, choose_task, &j);
    j.parts = tk_task_count(engine, j.keep, READ_CYCLES + op->in_width);
    tk_parallel(engine, call->rows * j.parts, score_task, &j);
}
