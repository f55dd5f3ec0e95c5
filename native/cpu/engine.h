/* What the files that drive the kernels share. */
#ifndef TK_ENGINE_H
#define TK_ENGINE_H
#include <stdatomic.h>

#include "kernels.h"

#define EXPORT __attribute__((visibility("default")))

typedef void tk_task(const void *context, int task, int thread);

typedef struct {
    char *data;
    size_t bytes;
} tk_memory;

/* A thread's part of the job. `task` and `context` change only while no task is unfinished. */
typedef struct {
    _Alignas(LINE) _Atomic uint64_t range; /* unclaimed tasks: the first in the low half, the end in the high */
    tk_task *task;
    const void *context;
} tk_queue;

struct tk_engine {
    const tk_tier *tier;
    int threads;
    atomic_int status;
    tk_memory shared, per_thread;
    size_t thread_stride;

    struct tk_pool *pool;
    atomic_int started, sleepers, closing;

    tk_queue *queues; /* one for each thread */
    _Alignas(LINE) atomic_int unfinished;
};

extern const tk_tier *const tk_tiers[];

/* Runs tasks 0..tasks on the pool and returns when all are done. Each thread starts on its own
 * run of neighbouring tasks, so jobs that number theirs by token keep a token's data on one core. */
void tk_parallel(tk_engine *engine, int tasks, tk_task *task, const void *context);

/* How many tasks to cut `items` into, if each takes about `cycles`. */
int tk_task_count(const tk_engine *engine, int items, size_t cycles);

/* The first of `items` that belongs to part `part` of `parts`. */
static inline int tk_share(int items, int part, int parts) { return (int)((int64_t)items * part / parts); }

/* Makes room in the scratch memory, whose contents are lost. On failure sets the status and returns 0. */
int tk_reserve(tk_engine *engine, size_t shared, size_t per_thread);

static inline void *tk_scratch(const tk_engine *engine, int thread) {
    return engine->per_thread.data + thread * engine->thread_stride;
}

/* One op of one step. */
typedef struct {
    tk_engine *engine;
    const tk_op *op;
    const tk_step *step;
    int rows;
    int pending; /* how many ops before `op`, all on single rows, have yet to run */
} tk_call;

/* Runs the pending ops on one row, which so stays in cache from the first to its consumer. */
void tk_catch_up(const tk_call *call, int row, int thread);
/* And on all rows. */
void tk_run_pending(const tk_call *call);

static inline float *tk_buffer(const tk_call *call, int index) { return index < 0 ? NULL : call->step->buffers[index]; }

/* Copies one stored row to `to`. On failure sets the status. */
void tk_read_row(tk_engine *engine, const tk_matrix *matrix, int row, void *to);
/* Turns the bytes of one stored row into floats. */
void tk_decode_row(const tk_tier *tier, const tk_matrix *matrix, int row, const uint8_t *bytes, float *to);

/* The multiplier of one group of a row. */
static inline float tk_scale_at(const tk_matrix *m, int row, int group) {
    float stored = float_at(m->scales, (m->scale_rows == 1 ? 0 : (size_t)row * ceil_div(m->cols, m->group)) + group, m->scale_format);
    return m->divide ? 1 / stored : stored;
}

/* Fills one panel from a matrix of latents, and returns how many of its codes changed. */
int tk_pack_latents(const tk_tier *tier, const tk_matrix *from, const tk_panels *to, int panel);
void tk_pack_scales(const tk_matrix *from, const tk_panels *to, int panel);

/* c (rows, cols) = a (rows, depth) b (depth, cols) + bias, added to c's own values if `accumulate`. */
typedef struct {
    int rows, cols, depth;
    float *c;
    const float *a, *bias;
    const void *b; /* floats of b_format, unless there are panels */
    const tk_panels *panels;
    int b_format, a_transposed, b_transposed, accumulate;
    int coarse; /* a and b may be rounded to 12 bits */
} tk_product;

void tk_gemm(tk_engine *engine, const tk_product *product);

void tk_attend(const tk_call *call);
void tk_attend_gradient(const tk_call *call);
void tk_matmul_dense(const tk_call *call);
void tk_matmul_int8(const tk_call *call);
void tk_matmul_gemm(const tk_call *call);
void tk_convolve(const tk_call *call);
void tk_pool_images(const tk_call *call);
void tk_rescore(const tk_call *call);
void tk_sum_rows(const tk_call *call);
void tk_scale_gradient(const tk_call *call);
void tk_sum_squares(const tk_call *call);
void tk_apply_update(const tk_call *call);
void tk_requantize(const tk_call *call);

#endif
