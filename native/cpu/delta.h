/* What the delta rule and its gradient both make of a token's inputs. */
#include "engine.h"

/* Where one value head's query, key and value begin in a row of x. */
typedef struct {
    int query, key, value;
} delta_columns;

static inline delta_columns columns_of(const tk_op *op, int head) {
    const int keys = op->kv_heads * op->head_dim, query = head / (op->heads / op->kv_heads) * op->head_dim;
    return (delta_columns){query, keys + query, 2 * keys + head * op->value_dim};
}

static inline float length_of(const tk_tier *tier, const float *x, int n) {
    return sqrtf(tier->magnitude(x, n, 1) + 1e-6f);
}

static inline float sigmoid_of(float x) { return 1 / (1 + expf(-x)); }

typedef struct {
    float log_keep, keep, beta;
} delta_gates;

/* Writes a token's normalised query and key for one value head, and returns its gates. */
static inline delta_gates prepare(const tk_call *call, size_t token, int head, float *query, float *key) {
    const tk_op *op = call->op;
    const tk_tier *tier = call->engine->tier;
    const int dim = op->head_dim;
    const delta_columns at = columns_of(op, head);
    const float *x = tk_input(call, 0) + token * op->in_width;
    scale_floats(query, x + at.query, dim, 1 / (length_of(tier, x + at.query, dim) * sqrtf((float)dim)));
    scale_floats(key, x + at.key, dim, 1 / length_of(tier, x + at.key, dim));

    const float decay = tk_input(call, 1)[token * op->heads + head];
    const float softplus = decay > 20 ? decay : log1pf(expf(decay));
    const float log_keep = -expf(op->log_rate[head]) * softplus;
    const float keep = log_keep < -40 ? 0 : expf(log_keep); /* or the state would fill with slow denormals */
    return (delta_gates){log_keep, keep, sigmoid_of(tk_input(call, 2)[token * op->heads + head])};
}
