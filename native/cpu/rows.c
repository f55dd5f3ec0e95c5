/* The ops that treat each row alone. */
#include "engine.h"

/* Rounds to `bits` bits, scaled by the row's largest magnitude. One NaN makes all NaN. */
static void round_to_width(float *y, const float *x, int n, int bits) {
    const float factor = (float)((1 << (bits - 1)) - 1) / peak_of(x, n, 1e-20f), step = 1 / factor;
    for (int i = 0; i < n; i++) y[i] = ((x[i] * factor + ROUNDER) - ROUNDER) * step;
}

/* `targets` holds `count` class numbers, then their weights. y is the loss, then the log of the softmax's sum. */
static void cross_entropy(const tk_tier *tier, float *y, const float *logits, int n, const float *targets, int count) {
    y[0] = 0;
    y[1] = tier->log_sum_exp(logits, n);
    for (int i = 0; i < count; i++) y[0] += targets[count + i] * (y[1] - logits[(int)targets[i]]);
}

/* `loss` is cross_entropy's y. */
static void cross_entropy_gradient(const tk_tier *tier, float *y, const float *logits, int n, const float *targets,
                                   int count, const float *loss) {
    float total = 0;
    for (int i = 0; i < count; i++) total += targets[count + i];
    tier->scaled_exp(y, logits, n, loss[1], total);
    for (int i = 0; i < count; i++) y[(int)targets[i]] -= targets[count + i];
}

/* y is the gradient by the n inputs, then that by the gain. */
static void head_norm_gradient(const tk_tier *tier, const tk_op *op, float *y, const float *x, const float *dy) {
    const int n = op->in_width, size = op->head_dim;
    float *by_gain = zero_floats(y + n, size);
    for (int head = 0; head < n; head += size) {
        tier->norm_gradient(y + head, x + head, dy + head, op->gain, size, op->epsilon, 0);
        const float factor = 1.0f / sqrtf(tier->magnitude(x + head, size, 1) / size + op->epsilon);
        for (int i = 0; i < size; i++) by_gain[i] += dy[head + i] * x[head + i] * factor;
    }
}

static void gather(const tk_call *call, const tk_op *op, float *y, int token, int thread) {
    const int index = op->by_position ? call->step->positions[token] : call->step->ids[token];
    uint8_t *stored = tk_scratch(call->engine, thread, op->matrix->row_bytes);
    tk_read_row(call->engine, op->matrix, index, stored);
    tk_decode_row(call->engine->tier, op->matrix, index, stored, y);
}

static void sinusoids(const tk_op *op, float *y, int position) {
    for (int i = 0; i < op->width; i++) {
        const float angle = position * op->frequencies[i]; /* rounded to f32, as it was when the models were trained */
        y[i] = (float)(op->cosines[i] ? cos(angle) : sin(angle)) * op->factor;
    }
}

static void running_norm(const tk_op *op, float *y, const float *x) {
    for (int i = 0, n = op->width; i < n; i++)
        y[i] = (x[i] - op->mean[i]) / sqrtf(op->variance[i] + op->epsilon) * op->gain[i] + op->shift[i];
}

static float activation(int function, float alpha, float x) {
    switch (function) {
    case TK_RELU: return x > 0 ? x : alpha * x;
    case TK_ELU: return x > 0 ? x : alpha * expm1f(x);
    case TK_TANH: return tanhf(x);
    default: return x * erfcf(-x * 0.70710678f) / 2;
    }
}

static void elementwise(const tk_tier *tier, const tk_op *op, float *y, const float *x) {
    if (op->function == TK_SIGMOID) tier->sigmoid(y, x, op->width);
    else
        for (int i = 0; i < op->width; i++) y[i] = activation(op->function, op->alpha, x[i]);
}

/* NaN stays NaN. */
static void clip(float *y, const float *x, int n, float low, float high) {
    for (int i = 0; i < n; i++) {
        const float raised = x[i] < low ? low : x[i];
        y[i] = raised > high ? high : raised;
    }
}

static float activation_slope(int function, float alpha, float x) {
    switch (function) {
    case TK_RELU: return x > 0 ? 1 : alpha;
    case TK_ELU: return x > 0 ? 1 : alpha * expf(x);
    case TK_TANH: return 1 / (coshf(x) * coshf(x));
    case TK_SIGMOID: return 0.5f / (1 + coshf(x));
    default: return erfcf(-x * 0.70710678f) / 2 + x * expf(-x * x / 2) * 0.39894228f; /* 1 / sqrt(2 pi) */
    }
}

static void run_row(const tk_call *call, const tk_op *op, size_t row, int thread) {
    const tk_tier *tier = call->engine->tier;
    const int n = op->width, token = op->selected ? call->step->rows[row] : (int)row;
    const float *x = tk_input_row(call, op, 0, row, thread), *other = tk_input_row(call, op, 1, row, thread);
    const float *first = tk_buffer(call, op->in[0]), *third = tk_buffer(call, op->in[2]);
    float *out = tk_buffer(call, op->out), *y = out + (op->out_fleeting ? (size_t)thread : row) * n;

    switch (op->kind) {
    case TK_GATHER: gather(call, op, y, token, thread); break;
    case TK_SINUSOIDS: sinusoids(op, y, call->step->positions[token]); break;
    case TK_SELECT: copy_floats(y, first + (size_t)token * n, n); break;
    case TK_UNSELECT: copy_floats(out + (size_t)token * n, x, n); break;
    case TK_SLICE: copy_floats(y, x + op->start, n); break;
    case TK_PAD: copy_floats(zero_floats(y, n) + op->start, x, op->in_width); break;
    case TK_ADD: tier->add(y, x, other, n); break;
    case TK_MULTIPLY:
        for (int i = 0; i < n; i++) y[i] = x[i] * other[i];
        break;
    case TK_SCALE: scale_floats(y, x, n, op->factor); break;
    case TK_CLIP: clip(y, x, n, op->bounds[0], op->bounds[1]); break;
    case TK_CLIP_GRADIENT:
        for (int i = 0; i < n; i++) y[i] = x[i] >= op->bounds[0] && x[i] <= op->bounds[1] ? other[i] : 0;
        break;
    case TK_HADAMARD: tier->hadamard(y, x, op->signs, n, op->block, op->backwards); break;
    case TK_ROUTE: tk_route(op, y, x); break;
    case TK_ROUTE_GRADIENT: tk_route_gradient(op, y, x, other, third + row * op->other_width); break;
    case TK_WEIGHTED_SUM: tk_weighted_sum(op, y, x, other); break;
    case TK_WEIGHTED_SUM_GRADIENT:
        tk_weighted_sum_gradient(op, y, x, other, third + row * (2 * op->in_width / op->other_width));
        break;
    case TK_ROUND: tier->round_values(y, x, n, op->format, op->block); break;
    case TK_ROUND_TO_WIDTH: round_to_width(y, x, n, (int)*op->bits); break;
    case TK_NORM: tier->norm(y, x, op->gain, op->shift, n, op->epsilon, op->centred); break;
    case TK_NORM_GRADIENT: tier->norm_gradient(y, x, other, op->gain, n, op->epsilon, op->centred); break;
    case TK_HEAD_NORM:
        for (int i = 0; i < n; i += op->head_dim)
            tier->norm(y + i, x + i, op->gain, NULL, op->head_dim, op->epsilon, 0);
        break;
    case TK_HEAD_NORM_GRADIENT: head_norm_gradient(tier, op, y, x, other); break;
    case TK_RUNNING_NORM: running_norm(op, y, x); break;
    case TK_ACTIVATE: tier->activate(y, x, other, n, op->function); break;
    case TK_ACTIVATE_GRADIENT:
        tier->activate_gradient(y, x, other, third ? third + row * n : NULL, n, op->function);
        break;
    case TK_ELEMENTWISE: elementwise(tier, op, y, x); break;
    case TK_ELEMENTWISE_GRADIENT:
        for (int i = 0; i < n; i++) y[i] = activation_slope(op->function, op->alpha, x[i]) * other[i];
        break;
    case TK_ROPE: tier->rope(y, x, other, n, op->head_dim, op->other_width, op->backwards); break;
    case TK_CROSS_ENTROPY: cross_entropy(tier, y, x, op->in_width, other, op->other_width / 2); break;
    case TK_CROSS_ENTROPY_GRADIENT:
        cross_entropy_gradient(tier, y, x, n, other, op->other_width / 2, third + 2 * row);
        break;
    }
}

void tk_run_pending_row(const tk_call *call, int row, int thread) {
    for (const tk_op *op = call->op - call->pending; op < call->op; op++) run_row(call, op, row, thread);
}

static void pending_task(const void *context, int first, int end, int thread) {
    for (int row = first; row < end; row++) tk_run_pending_row(context, row, thread);
}

void tk_run_pending(const tk_call *call) {
    enum { SINE_CYCLES = 50 };
    size_t cycles = 0;
    for (const tk_op *op = call->op - call->pending; op < call->op; op++)
        cycles += op->width * (op->kind == TK_SINUSOIDS ? SINE_CYCLES : 1);
    tk_share_out(call->engine, call->rows, cycles, pending_task, call);
}
