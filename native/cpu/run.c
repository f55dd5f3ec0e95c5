/* Replays a program, and runs the ops that treat each row alone. */
#include "engine.h"

static void round_values(float *y, const float *x, int n, int format) {
    float factor = format == TK_I8 ? int8_factor(x, n) : 1, scale = 1 / factor;
    for (int i = 0; i < n; i++) y[i] = format == TK_I8 ? to_int8(x[i] * factor) * scale : from_half(to_half(x[i]));
}

static void run_row(const tk_call *call, int row, int thread) {
    const tk_op *op = call->op;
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

typedef struct {
    const tk_call *call;
    int tasks;
} rows_job;

static void rows_task(const void *context, int task, int thread) {
    const rows_job *job = context;
    int rows = job->call->rows, end = tk_share(rows, task + 1, job->tasks);
    for (int row = tk_share(rows, task, job->tasks); row < end; row++) run_row(job->call, row, thread);
}

static void run_rows(const tk_call *call) {
    const tk_op *op = call->op;
    if (op->kind == TK_GATHER && !tk_reserve(call->engine, 0, op->matrix->row_bytes)) return;
    rows_job job = {call, tk_task_count(call->engine, call->rows, op->width * (op->kind == TK_WAVES ? 50 : 1))};
    tk_parallel(call->engine, job.tasks, rows_task, &job);
}

EXPORT int tk_run(tk_engine *engine, const tk_op *ops, int count, const tk_step *step) {
    atomic_store(&engine->status, TK_OK);
    for (const tk_op *op = ops; op < ops + count && atomic_load(&engine->status) == TK_OK; op++) {
        tk_call call = {engine, op, step, op->selected ? step->outputs : step->tokens};
        if (!call.rows) continue;
        switch (op->kind) {
        case TK_ATTEND: tk_attend(&call); break;
        case TK_MATMUL_DENSE: tk_matmul_dense(&call); break;
        case TK_MATMUL_INT8: tk_matmul_int8(&call); break;
        case TK_MATMUL_FLOAT:
        case TK_MATMUL_TRANSPOSED: tk_matmul_unpacked(&call); break;
        case TK_RESCORE: tk_rescore(&call); break;
        default: run_rows(&call);
        }
    }
    return atomic_load(&engine->status);
}
