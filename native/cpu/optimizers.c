/* Optimiser steps and gradient norms. Work is cut into spans that do not depend on the thread count. */
#include <stdlib.h>

#include "engine.h"

enum { SPAN = 4096 };

typedef struct {
    const tk_tier *tier;
    const tk_update *update; /* or, without one: */
    const float *values;
    float *squares; /* (spans) */
    size_t count;
    int span, spans, tasks;
} job;

static void spans_task(const void *context, int task, int thread) {
    const job *j = context;
    (void)thread;
    for (int i = tk_share(j->spans, task, j->tasks); i < tk_share(j->spans, task + 1, j->tasks); i++) {
        size_t first = (size_t)i * j->span;
        int n = j->count - first < (size_t)j->span ? (int)(j->count - first) : j->span;
        if (j->update) j->tier->update(j->update, first, n);
        else j->squares[i] = j->tier->magnitude(j->values + first, n, 1);
    }
}

static job plan(tk_engine *engine, size_t count, int span) {
    int spans = (int)((count + span - 1) / span);
    return (job){.tier = engine->tier, .count = count, .span = span, .spans = spans, .tasks = tk_task_count(engine, spans, span + 50)};
}

static double sum_squares(tk_engine *engine, const float *values, size_t count) {
    job j = plan(engine, count, SPAN);
    if (!tk_reserve(engine, j.spans * sizeof(float), 0)) return 0;
    j.values = values;
    j.squares = (float *)engine->shared.data;
    tk_parallel(engine, j.tasks, spans_task, &j);
    double sum = 0;
    for (int i = 0; i < j.spans; i++) sum += j.squares[i];
    return sum;
}

void tk_sum_squares(const tk_call *call) {
    const tk_matrix *m = call->op->matrix;
    *call->op->state = (float)sum_squares(call->engine, m->data, (size_t)m->rows * m->cols);
}

static void update(tk_engine *engine, const tk_update *u) {
    const int by_rows = u->optimizer >= TK_ADAMWQUANT && u->optimizer <= TK_HC8;
    job j = plan(engine, (size_t)u->rows * u->cols, by_rows ? u->cols : SPAN);
    j.update = u;
    tk_parallel(engine, j.tasks, spans_task, &j);
}

/* Muon: five Newton-Schulz steps bring the direction's singular values near 1. The gradient holds it. */
static void step_orthogonally(tk_engine *engine, const tk_update *u) {
    const int tall = u->rows > u->cols, n = tall ? u->cols : u->rows, m = tall ? u->rows : u->cols;
    const size_t count = (size_t)n * m, square = (size_t)n * n;
    float *memory = malloc((count + 2 * square) * sizeof(float));
    if (!memory) {
        atomic_store(&engine->status, TK_NO_MEMORY);
        return;
    }
    float *x = u->gradient, *next = memory, *gram = memory + count, *factor = gram + square;
    const float shrink = 1 / fmaxf((float)sqrt(sum_squares(engine, x, count)), 1e-7f);
    for (size_t i = 0; i < count; i++) x[i] *= shrink;
    for (int step = 0; step < 5; step++) {
        tk_gemm(engine, &(tk_product){n, n, m, gram, x, .b = x, .a_transposed = tall, .b_transposed = !tall});
        tk_gemm(engine, &(tk_product){n, n, n, factor, gram, .b = gram});
        for (size_t i = 0; i < square; i++) factor[i] = 2.0315f * factor[i] - 4.775f * gram[i];
        for (size_t i = 0; i < square; i += n + 1) factor[i] += 3.4445f;
        tk_gemm(engine, &(tk_product){u->rows, u->cols, n, next, tall ? x : factor, .b = tall ? factor : x});
        float *old = x;
        x = next;
        next = old;
    }
    /* This size makes a step about as large as AdamW's, so that both take the same rates. */
    const float size = 0.2f * sqrtf((float)m);
    for (size_t i = 0; i < count; i++) u->gradient[i] = size * x[i];
    free(memory);
    tk_update given = *u;
    given.optimizer = TK_GIVEN_STEP;
    update(engine, &given);
}

void tk_apply_update(const tk_call *call) {
    const tk_update *u = call->op->update;
    update(call->engine, u);
    if (u->optimizer == TK_MUON) step_orthogonally(call->engine, u);
}
