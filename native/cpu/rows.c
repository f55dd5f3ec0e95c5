/* The ops that treat each row alone. */
#include "engine.h"

/* To `bits` bits under the row's largest magnitude. A NaN in the row spreads over it. */
static void round_to_width(float *y, const float *x, int n, int bits) {
    uint32_t peak = bits_of(1e-20f);
    for (int i = 0; i < n; i++) peak = (bits_of(x[i]) & 0x7FFFFFFF) > peak ? bits_of(x[i]) & 0x7FFFFFFF : peak;
    const float factor = (float)((1 << (bits - 1)) - 1) / float_of(peak), step = 1 / factor;
    for (int i = 0; i < n; i++) y[i] = ((x[i] * factor + ROUNDER) - ROUNDER) * step;
}

/* `targets` holds `count` class numbers, then their weights. y is the loss, then the log of the softmax's sum. */
static void cross_entropy(const tk_tier *tier, float *y, const float *logits, int n, const float *targets, int count) {
    y[0] = 0;
    y[1] = tier->log_sum_exp(logits, n);
    for (int i = 0; i < count; i++) y[0] += targets[count + i] * (y[1] - logits[(int)targets[i]]);
}

static void cross_entropy_gradient(const tk_tier *tier, float *y, const float *logits, int n, const float *targets, int count, float shift) {
    float total = 0;
    for (int i = 0; i < count; i++) total += targets[count + i];
    tier->scaled_exp(y, logits, n, shift, total);
    for (int i = 0; i < count; i++) y[(int)targets[i]] -= targets[count + i];
}

/* y is the gradient by the n inputs, then that by the gain. */
static void head_norm_gradient(const tk_tier *tier, const tk_op *op, float *y, const float *x, const float *dy) {
    const int n = op->in_width, size = op->head_dim;
    float *by_gain = memset(y + n, 0, size * sizeof(float));
    for (int head = 0; head < n; head += size) {
        tier->norm_gradient(y + head, x + head, dy + head, op->vectors[0], size, op->number, 0);
        const float factor = 1.0f / sqrtf(tier->magnitude(x + head, size, 1) / size + op->number);
        for (int i = 0; i < size; i++) by_gain[i] += dy[head + i] * x[head + i] * factor;
    }
}

static float curve(int function, float alpha, float x) {
    switch (function) {
    case TK_RELU: return x > 0 ? x : alpha * x;
    case TK_ELU: return x > 0 ? x : alpha * expm1f(x);
    case TK_TANH: return tanhf(x);
    case TK_SIGMOID: return 1 / (1 + expf(-x));
    default: return x * erfcf(-x * 0.70710678f) / 2;
    }
}

static float curve_slope(int function, float alpha, float x) {
    switch (function) {
    case TK_RELU: return x > 0 ? 1 : alpha;
    case TK_ELU: return x > 0 ? 1 : alpha * expf(x);
    case TK_TANH: return 1 / (coshf(x) * coshf(x));
    case TK_SIGMOID: return 0.5f / (1 + coshf(x));
    default: return erfcf(-x * 0.70710678f) / 2 + x * expf(-x * x / 2) * 0.39894228f; /* 1 / sqrt(2 pi) */
    }
}

static void run_row(const tk_call *call, const tk_op *op, int row, int thread) {
    const tk_step *step = call->step;
    const tk_tier *tier = call->engine->tier;
    const int n = op->width;
    const float *const *vectors = op->vectors;
    const float *input = tk_buffer(call, op->in[0]), *second = tk_buffer(call, op->in[1]), *third = tk_buffer(call, op->in[2]);
    const float *x = input ? input + (size_t)row * op->in_width : NULL;
    const float *other = second ? second + (size_t)row * op->other_width : NULL;
    float *out = tk_buffer(call, op->out), *y = out + (size_t)row * n;
    int token = op->selected ? step->rows[row] : row;

    switch (op->kind) {
    case TK_GATHER: {
        int index = op->mode ? step->positions[token] : step->ids[token];
        tk_read_row(call->engine, op->matrix, index, tk_scratch(call->engine, thread));
        tk_decode_row(tier, op->matrix, index, tk_scratch(call->engine, thread), y);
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
    case TK_UNSELECT: memcpy(out + (size_t)token * n, x, n * sizeof(float)); break;
    case TK_SLICE: memcpy(y, x + op->mode, n * sizeof(float)); break;
    case TK_PAD:
        memset(y, 0, n * sizeof(float));
        memcpy(y + op->mode, x, op->in_width * sizeof(float));
        break;
    case TK_ADD: tier->add(y, x, other, n); break;
    case TK_SCALE:
        for (int i = 0; i < n; i++) y[i] = x[i] * op->number;
        break;
    case TK_ROUND: tier->round_values(y, x, n, op->mode, op->block); break;
    case TK_ROUND_TO_WIDTH: round_to_width(y, x, n, (int)*vectors[0]); break;
    case TK_NORM: tier->norm(y, x, vectors[0], vectors[1], n, op->number, op->mode); break;
    case TK_NORM_GRADIENT: tier->norm_gradient(y, x, other, vectors[0], n, op->number, op->mode); break;
    case TK_HEAD_NORM:
        for (int i = 0; i < n; i += op->head_dim) tier->norm(y + i, x + i, vectors[0], NULL, op->head_dim, op->number, 0);
        break;
    case TK_HEAD_NORM_GRADIENT: head_norm_gradient(tier, op, y, x, other); break;
    case TK_RUNNING_NORM:
        for (int i = 0; i < n; i++) y[i] = (x[i] - vectors[2][i]) / sqrtf(vectors[3][i] + op->number) * vectors[0][i] + vectors[1][i];
        break;
    case TK_ACTIVATE: tier->activate(y, x, other, n, op->mode); break;
    case TK_ACTIVATE_GRADIENT: tier->activate_gradient(y, x, other, third ? third + (size_t)row * n : NULL, n, op->mode); break;
    case TK_ELEMENTWISE:
        for (int i = 0; i < n; i++) y[i] = curve(op->mode, op->number, x[i]);
        break;
    case TK_ELEMENTWISE_GRADIENT:
        for (int i = 0; i < n; i++) y[i] = curve_slope(op->mode, op->number, x[i]) * other[i];
        break;
    case TK_ROPE: tier->rope(y, x, other, n, op->other_width, op->mode); break;
    case TK_CROSS_ENTROPY: cross_entropy(tier, y, x, op->in_width, other, op->other_width / 2); break;
    case TK_CROSS_ENTROPY_GRADIENT: cross_entropy_gradient(tier, y, x, n, other, op->other_width / 2, third[2 * row + 1]); break;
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

void tk_run_pending(const tk_call *call) {
    size_t cycles = 0;
    for (const tk_op *op = call->op - call->pending; op < call->op; op++) cycles += op->width * (op->kind == TK_WAVES ? 50 : 1);
    rows_job job = {call, tk_task_count(call->engine, call->rows, cycles)};
    tk_parallel(call->engine, job.tasks, rows_task, &job);
}
