/* The convolution along a sequence, and its gradients. Threads share out the columns, and take the tokens in order. */
#include "engine.h"

/* The state is a ring: position p is its row p modulo taps - 1. */
static void convolve(const tk_call *call, int token, int col, int count) {
    const tk_op *op = call->op;
    const size_t width = op->in_width;
    const int position = call->step->positions[token], kept = op->taps - 1;
    const float *x = tk_input(call, 0) + token * width + col;
    float *ring = tk_recurrent_state(call, token) + col;
    float *y = zero_floats(tk_output(call) + token * width + col, count);
    for (int back = min_int(kept, position); back >= 0; back--) {
        const float *input = back ? ring + (position - back) % kept * width : x;
        call->engine->tier->add_product(y, op->weight + (kept - back) * width + col, input, count);
    }
    copy_floats(ring + position % kept * width, x, count);
}

/* Adds one token's share to the gradient of its own and earlier inputs, or to that of the weight. */
static void differentiate(const tk_call *call, int token, int col, int count) {
    const tk_op *op = call->op;
    const tk_tier *tier = call->engine->tier;
    const size_t width = op->in_width;
    const float *dy = tk_input(call, 0) + token * width + col;
    if (op->kind == TK_CAUSAL_CONV_TRANSPOSED) zero_floats(tk_output(call) + token * width + col, count);
    for (int back = 0; back < op->taps && back <= call->step->positions[token]; back++) {
        const size_t tap = (op->taps - 1 - back) * width + col, input = (token - back) * width + col;
        if (op->kind == TK_CAUSAL_CONV_TRANSPOSED)
            tier->add_product(tk_output(call) + input, dy, op->weight + tap, count);
        else tier->add_product(op->gradient + tap, dy, tk_input(call, 1) + input, count);
    }
}

static void strips_task(const void *context, int first, int end, int thread) {
    const tk_call *call = context;
    const int col = first * PANEL, count = min_int(end * PANEL, call->op->in_width) - col;
    for (int token = 0; token < call->rows; token++)
        (call->op->kind == TK_CAUSAL_CONV ? convolve : differentiate)(call, token, col, count);
}

void tk_causal_conv(const tk_call *call) {
    enum { STRIPS = 48 }; /* of a task: its weights and state stay in L1, and its rows are long enough to stream */
    tk_engine *engine = call->engine;
    const int strips = ceil_div(call->op->in_width, PANEL);
    const int worthwhile = tk_task_count(engine, strips, 8 * (size_t)call->op->taps * call->rows);
    const int parts = (int)round_up(ceil_div(strips, STRIPS), min_int(worthwhile, engine->threads));
    tk_split(engine, strips, worthwhile > 1 ? min_int(parts, strips) : 1, strips_task, call);
}
