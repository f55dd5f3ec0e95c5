/* Optimiser steps and gradient norms. Work is cut into spans that do not depend on the thread count. */
#include "engine.h"

enum { SPAN = 4096, CYCLES_TO_START = 50 };

static int span_count(size_t count, int span) { return (int)((count + span - 1) / span); }
static int span_length(size_t count, size_t first, size_t span) {
    return (int)(count - first < span ? count - first : span);
}

typedef struct {
    const tk_tier *tier;
    const float *values;
    size_t count;
    float *squares; /* (spans) */
} norm_job;

static void square_spans(const void *context, int first, int end, int thread) {
    const norm_job *j = context;
    for (size_t i = first; i < (size_t)end; i++)
        j->squares[i] = j->tier->magnitude(j->values + i * SPAN, span_length(j->count, i * SPAN, SPAN), 1);
}

static double sum_squares(tk_engine *engine, const float *values, size_t count) {
    const int spans = span_count(count, SPAN);
    const norm_job j = {engine->tier, values, count, tk_shared(engine, spans * sizeof(float))};
    if (!j.squares) return 0;
    tk_share_out(engine, spans, SPAN + CYCLES_TO_START, square_spans, &j);
    double sum = 0;
    for (int i = 0; i < spans; i++) sum += j.squares[i];
    return sum;
}

void tk_sum_squares(const tk_call *call) {
    const tk_matrix *m = call->op->matrix;
    *call->op->scalar = (float)sum_squares(call->engine, m->data, (size_t)m->rows * m->cols);
}

typedef struct {
    const tk_tier *tier;
    const tk_update *update;
    size_t count;
    int span;
} update_job;

static void update_spans(const void *context, int first, int end, int thread) {
    const update_job *j = context;
    for (size_t i = first; i < (size_t)end; i++)
        j->tier->update(j->update, i * j->span, span_length(j->count, i * j->span, j->span));
}

static void update(tk_engine *engine, const tk_update *u) {
    const int by_rows = u->optimizer == TK_ADAMWQUANT || u->optimizer == TK_ADAMW8BIT || u->optimizer == TK_HC8;
    const update_job j = {engine->tier, u, (size_t)u->rows * u->cols, by_rows ? u->cols : SPAN};
    tk_share_out(engine, span_count(j.count, j.span), j.span + CYCLES_TO_START, update_spans, &j);
}

/* n is the weight's shorter side. */
typedef struct {
    float *next;          /* like the weight */
    float *gram, *factor; /* (n, n) */
} muon_workspace;

static size_t lay_out(const tk_update *u, muon_workspace *w, char *memory) {
    const size_t n = min_int(u->rows, u->cols);
    tk_arena arena = {.start = memory};
    w->next = tk_take_floats(&arena, (size_t)u->rows * u->cols);
    w->gram = tk_take_floats(&arena, n * n);
    w->factor = tk_take_floats(&arena, n * n);
    return arena.used;
}

/* One Newton-Schulz step: next = (3.4445 - 4.775 G + 2.0315 G^2) x, where G = x x^T. A tall x is transposed. */
static void orthogonalise(tk_engine *engine, const tk_update *u, const muon_workspace *w, const float *x, float *next) {
    const int tall = u->rows > u->cols, n = min_int(u->rows, u->cols), m = max_int(u->rows, u->cols);
    const size_t square = (size_t)n * n;
    float *gram = w->gram, *factor = w->factor;
    tk_gemm(engine, &(tk_product){n, n, m, .c = gram, .a = x, .b = x, .a_transposed = tall, .b_transposed = !tall});
    tk_gemm(engine, &(tk_product){n, n, n, .c = factor, .a = gram, .b = gram});
    for (size_t i = 0; i < square; i++) factor[i] = 2.0315f * factor[i] - 4.775f * gram[i];
    for (size_t i = 0; i < square; i += n + 1) factor[i] += 3.4445f;
    tk_gemm(engine, &(tk_product){u->rows, u->cols, n, .c = next, .a = tall ? x : factor, .b = tall ? factor : x});
}

/* Muon: five such steps bring the singular values of its direction, held in the gradient, near 1. */
static void step_orthogonally(tk_engine *engine, const tk_update *u) {
    const size_t count = (size_t)u->rows * u->cols;
    const float shrink = 1 / fmaxf((float)sqrt(sum_squares(engine, u->gradient, count)), 1e-7f);
    muon_workspace w;
    char *memory = tk_shared(engine, lay_out(u, &w, NULL));
    if (!memory) return;
    lay_out(u, &w, memory);

    float *x = u->gradient, *next = w.next;
    for (size_t i = 0; i < count; i++) x[i] *= shrink;
    for (int step = 0; step < 5; step++) {
        orthogonalise(engine, u, &w, x, next);
        float *old = x;
        x = next;
        next = old;
    }
    /* This size makes a step about as large as AdamW's, so that both take the same rates. */
    const float size = 0.2f * sqrtf((float)max_int(u->rows, u->cols));
    for (size_t i = 0; i < count; i++) u->gradient[i] = size * x[i];
    tk_update given = *u;
    given.optimizer = TK_GIVEN_STEP;
    if (tk_ok(engine)) update(engine, &given);
}

void tk_apply_update(const tk_call *call) {
    const tk_update *u = call->op->update;
    update(call->engine, u);
    if (u->optimizer == TK_MUON) step_orthogonally(call->engine, u);
}
