/* Replays a program, and runs the ops that treat each row alone. */
#include "engine.h"

static void round_values(float *y, const float *x, int n, int format) {
    float factor = format == TK_I8 ? int8_factor(x, n) : 1, scale = 1 / factor;
    for (int i = 0; i < n; i++) y[i] = format == TK_I8 ? to_int8(x[i] * factor) * scale : from_half(to_half(x[i]));
}

static void run_row(const tk_call *call, const tk_op *op, int row, int thread) {
    const tk_step *step = call->step;
    const tk_tier *tier = call->engine->tier;
    const int n = op->width;
    const float *const *vectors = op->vectors;
    const float *input = tk_buffer(call, op->in[0]), *other = tk_buffer(call, op->in[1]);
    const float *x = input ? input + (size_t)row * op->in_width : NULL;
    float *y = tk_buffer(call, op->out) + (size_t)row * n;
    int token = op->selected ? step->rows[row] : row;

    switch (op->kind) {
    case TK_GATHER: {
        int index = op->mode ? step->positions[token] : step->ids[token];
        tk_read_row(call->engine, op->matrix, index, tk_scratch(call->engine, thread));
        tk_decode_row(op->matrix, index, tk_scratch(call->engine, thread), y);
        break;
    }
    case TK_WAVES:
        /* The angle is rounded to f32, as it was when the models were trained. */
        for (int i = 0; i < n; i++) {
            float angle = step->positions[token] * vectors[0][i];
            y[i] = (float)(vectors[1][i] ? cos(angle) : sin(angle)) * op->number;
        }
        break;
    case TK_SELECT: memcpy(y, input + (size_t)token * n, n * sizeof(float)); break;
    case TK_SLICE: memcpy(y, x + op->mode, n * sizeof(float)); break;
    case TK_ADD: tier->add(y, x, other + (size_t)row * n, n); break;
    case TK_ROUND: round_values(y, x, n, op->mode); break;
    case TK_NORM: tier->norm(y, x, vectors[0], vectors[1], n, op->number, op->mode); break;
    case TK_AFFINE: for (int i = 0; i < n; i++) y[i] = x[i] * vectors[0][i] + vectors[1][i]; break;
    case TK_ACTIVATE: tier->activate(y, x, other ? other + (size_t)row * n : NULL, n, op->mode); break;
    case TK_ROPE: tier->rope(y, x, other + (size_t)row * op->head_dim, n, op->head_dim); break;
    }
}

void tk_catch_up(const tk_call *call, int row, int thread) {
    for (const tk_op *op = call->op - call->pending; op < call->op; op++) run_row(call, op, row, thread);
}

typedef struct {
    const tk_call *call;
    int tasks;
} rows_job;

static void rows_task(const void *context, int task, int thread) {
    const rows_job *job = context;
    int rows = job->call->rows, end = tk_share(rows, task + 1, job->tasks);
    for (int row = tk_share(rows, task, job->tasks); row < end; row++) tk_catch_up(job->call, row, thread);
}

static void run_pending(const tk_call *call) {
    size_t cycles = 0;
    for (const tk_op *op = call->op - call->pending; op < call->op; op++) cycles += op->width * (op->kind == TK_WAVES ? 50 : 1);
    rows_job job = {call, tk_task_count(call->engine, call->rows, cycles)};
    tk_parallel(call->engine, job.tasks, rows_task, &job);
}

static void run_whole(const tk_call *call) {
    switch (call->op->kind) {
    case TK_ATTEND: tk_attend(call); break;
    case TK_MATMUL_DENSE: tk_matmul_dense(call); break;
    case TK_MATMUL_INT8: tk_matmul_int8(call); break;
    case TK_MATMUL_FLOAT:
    case TK_MATMUL_TRANSPOSED: tk_matmul_unpacked(call); break;
    case TK_RESCORE: tk_rescore(call); break;
    }
}

/* Ops on single rows wait, and then run together: in one pass, or in the pass that rounds a product's inputs. */
EXPORT int tk_run(tk_engine *engine, const tk_op *ops, int count, const tk_step *step) {
    atomic_store(&engine->status, TK_OK);
    for (const tk_op *op = ops, *end = ops + count; op < end && atomic_load(&engine->status) == TK_OK;) {
        const int selected = op->selected;
        tk_call call = {engine, op, step, selected ? step->outputs : step->tokens, 0};
        for (; op < end && op->kind < TK_ATTEND && op->selected == selected; op++, call.pending++)
            if (op->kind == TK_GATHER && !tk_reserve(engine, 0, op->matrix->row_bytes)) return TK_NO_MEMORY;
        call.op = op;
        const int whole = op < end && op->selected == selected;
        op += whole;
        if (!call.rows) continue;
        if (call.pending && !(whole && call.op->kind == TK_MATMUL_INT8)) run_pending(&call);
        if (whole) run_whole(&call);
    }
    return atomic_load(&engine->status);
}
