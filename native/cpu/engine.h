/* What the drivers share. A driver cuts one op into tasks, finds them memory, and calls a tier's kernels.
 *
 *   run.c        replays a program, one driver after another
 *   engine.c     the thread pool
 *   memory.c     scratch memory
 *   orders.c     reorders ternary weights for the work at hand
 *   kernels.h    what a tier provides: generic/ has the kernels, tiers/ each instruction set's primitives */
#ifndef TK_ENGINE_H
#define TK_ENGINE_H
#include <stdatomic.h>

#include "kernels.h"

#define EXPORT __attribute__((visibility("default")))

typedef void tk_task(const void *context, int task, int thread);
typedef void tk_range_task(const void *context, int first, int end, int thread);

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
    tk_cost *cost; /* that of the running op, if the step is profiled */
    tk_memory shared, scratch;
    tk_memory copy; /* of a matrix that is being reordered. Few steps need it, and it is freed after each */
    size_t scratch_stride; /* bytes from one thread's scratch to the next one's */

    struct tk_pool *pool;
    atomic_int started, sleepers, closing;

    tk_queue *queues; /* one for each thread */
    _Alignas(LINE) atomic_int unfinished;
    _Alignas(LINE) atomic_int preparing; /* see tk_parallel_after */
};

extern const tk_tier *const tk_tiers[];

/* After a failure, a step runs no further op. */
static inline int tk_ok(tk_engine *engine) { return atomic_load(&engine->status) == TK_OK; }

/* ---- Threads ---- */

/* Runs tasks 0..tasks on the pool and returns when all are done. Each thread starts on its own
 * run of neighbouring tasks, so jobs that number theirs by token keep a token's data on one core. */
void tk_parallel(tk_engine *engine, int tasks, tk_task *task, const void *context);

/* Likewise, after the caller alone has run `prepare`. The tasks of a product start meanwhile, and fetch their weights
 * from one panel on in tk_await_inputs. So the memory stays busy while one thread rounds the inputs. */
void tk_parallel_after(tk_engine *engine, void (*prepare)(const void *context), int tasks, tk_task *task,
                       const void *context);
void tk_await_inputs(tk_engine *engine, const tk_panels *w, int panel);

/* Runs items 0..items as tk_parallel does, in `parts` even ranges. */
void tk_split(tk_engine *engine, int items, int parts, tk_range_task *task, const void *context);

/* How many parts to cut `items` into, if each item takes about `cycles`. */
int tk_task_count(const tk_engine *engine, int items, size_t cycles);

static inline void tk_share_out(tk_engine *engine, int items, size_t cycles, tk_range_task *task, const void *context) {
    tk_split(engine, items, tk_task_count(engine, items, cycles), task, context);
}

/* Whether so many equal tasks would leave threads idle for long. */
static inline int tk_uneven(const tk_engine *engine, int tasks) {
    return tasks % engine->threads && tasks < 4 * engine->threads;
}

/* The first of `items` that belongs to part `part` of `parts`. */
static inline int tk_share(int items, int part, int parts) { return (int)((int64_t)items * part / parts); }

/* ---- Memory ----
 *
 * An op may borrow one block that all threads share, and one of scratch for each thread. Both start on a line, and
 * hold nothing in particular. AddressSanitizer is told which of their bytes were asked for. */

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
enum { GUARD = 4 * LINE }; /* forbidden bytes after each array */
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) (void)0
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) (void)0
enum { GUARD = 0 };
#endif

/* On failure these three set the status, and return NULL or 0. */
void *tk_copy_room(tk_engine *engine, size_t bytes);
void *tk_shared(tk_engine *engine, size_t bytes);
int tk_reserve_scratch(tk_engine *engine, size_t bytes);
void tk_free_copy_room(tk_engine *engine);

static inline void *tk_scratch(const tk_engine *engine, int thread, size_t bytes) {
    char *start = engine->scratch.data + thread * engine->scratch_stride;
    ASAN_POISON_MEMORY_REGION(start, engine->scratch_stride);
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    return start;
}

/* Cuts a block into arrays. Without a `start` it only adds up their sizes, so one function can measure and cut. */
typedef struct {
    char *start;
    size_t used;
} tk_arena;

static inline void *tk_take(tk_arena *arena, size_t bytes) {
    const size_t offset = arena->used;
    arena->used += round_up(bytes, LINE) + GUARD;
    if (!arena->start) return NULL;
    ASAN_POISON_MEMORY_REGION(arena->start + offset + bytes, arena->used - offset - bytes);
    return arena->start + offset;
}

static inline float *tk_take_floats(tk_arena *arena, size_t count) { return tk_take(arena, count * sizeof(float)); }

/* Takes the arrays of `x`, whose sizes are set. */
static inline void tk_take_rounded(tk_arena *arena, tk_rounded *x, size_t tokens) {
    x->codes = tk_take(arena, tokens * x->depth);
    x->scales = tk_take_floats(arena, tokens * x->segments);
    x->sums = tk_take(arena, tokens * x->segments * sizeof(int32_t));
}

/* ---- Ops ---- */

/* One op of one step. */
typedef struct {
    tk_engine *engine;
    const tk_op *op;
    const tk_step *step;
    int rows;
    int pending; /* how many ops before `op`, all on single rows, have yet to run */
} tk_call;

static inline float *tk_buffer(const tk_call *call, int index) { return index < 0 ? NULL : call->step->buffers[index]; }
static inline const float *tk_input(const tk_call *call, int i) { return tk_buffer(call, call->op->in[i]); }
static inline float *tk_output(const tk_call *call) { return call->step->buffers[call->op->out]; }

/* A row of an op's first or second input, as the thread that runs it has it. NULL if there is no such input. */
static inline const float *tk_input_row(const tk_call *call, const tk_op *op, int i, size_t row, size_t thread) {
    const float *buffer = tk_buffer(call, op->in[i]);
    return buffer ? buffer + (op->in_fleeting[i] ? thread : row) * (i ? op->other_width : op->in_width) : NULL;
}

/* Run the pending ops on one row, which so stays in cache for its consumer, or on all rows. */
void tk_run_pending_row(const tk_call *call, int row, int thread);
void tk_run_pending(const tk_call *call);

/* The length of the longest sequence, up to the end of the step. */
static inline int tk_longest_sequence(const tk_step *step) {
    int keys = 0;
    for (int t = 0; t < step->tokens; t++) keys = max_int(keys, step->positions[t] + 1);
    return keys;
}

/* Lists the first token of each of a training step's sequences, and then the step's end. Returns their number. */
static inline int tk_find_sequences(const tk_step *step, int *starts) {
    int count = 0;
    for (int t = 0; t < step->tokens; t++)
        if (step->positions[t] == 0) starts[count++] = t;
    starts[count] = step->tokens;
    return count;
}

/* The op's part of the recurrent state of a token's sequence. */
static inline float *tk_recurrent_state(const tk_call *call, int token) {
    const tk_cache *cache = call->step->cache;
    return cache->recurrent + call->step->slots[token] * cache->recurrent_size + call->op->state;
}

/* The first position that the token at `position` attends to. */
static inline int tk_first_key(const tk_op *op, int position) {
    return op->most_keys ? max_int(0, position + 1 - op->most_keys) : 0;
}

/* The sizes of a product's rounded inputs. */
static inline tk_rounded tk_rounded_shape(const tk_op *op, const tk_panels *w) {
    return (tk_rounded){.depth = w->depth, .segment = op->segment, .segments = ceil_div(w->depth, op->segment)};
}

/* The tokens of x from `token` on. */
static inline tk_rounded tk_rounded_from(const tk_rounded *x, size_t token) {
    tk_rounded rest = *x;
    rest.codes += token * x->depth;
    rest.scales += token * x->segments;
    rest.sums += token * x->segments;
    return rest;
}

/* Floats per row of attention's scores. An odd number of lines spreads rows over cache sets. */
static inline size_t tk_score_stride(int keys) { return round_up(keys, 2 * PANEL) + PANEL; }

typedef void tk_driver(const tk_call *call);
tk_driver tk_attend, tk_attend_gradient, tk_causal_conv, tk_delta_rule, tk_delta_rule_gradient, tk_expert_products;
tk_driver tk_matmul_dense, tk_matmul_int8, tk_matmul_float, tk_matmul_transposed, tk_matmul_gradient, tk_rescore;
tk_driver tk_matmul_screened, tk_convolve, tk_pool_images;
tk_driver tk_sum_rows, tk_scale_gradient, tk_sum_squares, tk_apply_update, tk_requantize, tk_merge;

/* Puts the op's weights in the order that suits the step. */
void tk_order_weights(const tk_call *call);

/* Parts of tk_matmul_int8, for TK_BY_ROW: the lone token's codes as a line's four planes meet them, 256 at a time; and
 * the second target's results for a tile of the first. */
void tk_lay_out_planes(int8_t *planes, const int8_t *codes, int depth);
void tk_multiply_open_rows(const tk_call *call, const tk_rounded *x, const int8_t *planes, const tk_tile *gates);
/* For TK_BY_COLUMN: the whole product, and the size of its `sums`. */
void tk_multiply_live_columns(const tk_call *call, const tk_rounded *x, int32_t *sums);
size_t tk_column_sums_bytes(const tk_call *call);

/* The `place`-th largest of `count` ranks, from 1. */
int32_t tk_largest(const int32_t *ranks, int count, int place);
/* The same among the ranks of every `stride`-th of `width` scores, which go to `sample`. Past the last, INT32_MIN. */
int32_t tk_largest_sampled(const float *scores, int width, int stride, int place, int32_t *sample);
/* Lists those of scores first..end whose rank is at least `least`, and returns how many. */
int tk_list_reaching(int *rows, const float *scores, int first, int end, int32_t least);

/* One row of each op of routing.c. */
void tk_route(const tk_op *op, float *routes, const float *logits);
void tk_route_gradient(const tk_op *op, float *dx, const float *logits, const float *routes, const float *dy);
void tk_weighted_sum(const tk_op *op, float *y, const float *x, const float *routes);
void tk_weighted_sum_gradient(const tk_op *op, float *dx, const float *x, const float *routes, const float *dy);

/* c (rows, cols) = a (rows, depth) b (depth, cols) + bias, added to c's own values if `accumulate`. */
typedef struct {
    int rows, cols, depth;
    float *c;
    const float *a, *bias;
    const void *b; /* floats of b_format, unless there are panels */
    const tk_panels *panels;
    int b_format, a_transposed, b_transposed, accumulate;
    int a_stride; /* floats from one row of a to the next, if that is more than the depth */
    int coarse;   /* a and b may be rounded to 12 bits */
} tk_product;

void tk_gemm(tk_engine *engine, const tk_product *product);
/* tk_gemm within a task: on this thread, in tk_gemm_bytes() of `memory`. */
void tk_gemm_alone(const tk_tier *tier, const tk_product *product, char *memory);
size_t tk_gemm_bytes(void);
/* tk_gemm with the op's weight as b. */
void tk_gemm_by_weight(tk_engine *engine, const tk_op *op, tk_product product);

/* ---- Stored matrices ---- */

/* Copies one row to `to`. On failure sets the status. */
void tk_read_row(tk_engine *engine, const tk_matrix *matrix, int row, void *to);
/* With a `block`, a product takes the rows of its mapped float matrix in slabs of so many, and releases each slab's
 * pages. A large head then never lies in memory whole. */
static inline int tk_slab_rows(const tk_op *op) { return op->block ? op->block : op->matrix->rows; }
void tk_release_slab(const tk_op *op, int first_row, int rows);
/* Turns the bytes of one row into floats. */
void tk_decode_row(const tk_tier *tier, const tk_matrix *matrix, int row, const uint8_t *bytes, float *to);

/* The multiplier of one group of a row. */
static inline float tk_scale_at(const tk_matrix *m, int row, int group) {
    const size_t first = m->scale_rows == 1 ? 0 : (size_t)row * ceil_div(m->cols, m->group);
    const float stored = float_at(m->scales, first + group, m->scale_format);
    return m->divide ? 1 / stored : stored;
}

/* Fills one panel from a matrix of latents, and returns how many of its codes changed. */
int tk_pack_latents(const tk_tier *tier, const tk_matrix *from, const tk_panels *to, int panel);
/* Fills the `count` words of one panel, which are zero, from a matrix of codes. */
void tk_pack_codes(const tk_matrix *from, uint32_t *words, size_t count, int panel);
void tk_pack_scales(const tk_matrix *from, const tk_panels *to, int panel);

#endif
