/* The row ops of a mixture of experts. A row of routes holds `chosen` experts' numbers, and then their probabilities.
 */
#include "engine.h"

static int holds(const float *routes, int chosen, int expert) {
    for (int rank = 0; rank < chosen; rank++)
        if (routes[rank] == expert) return 1;
    return 0;
}

/* Whether an expert takes part in the softmax. */
static int competes(const tk_op *op, const float *routes, int chosen, int expert) {
    return !op->renormalize || holds(routes, chosen, expert);
}

void tk_route(const tk_op *op, float *routes, const float *logits) {
    const int chosen = op->width / 2;
    float *best = routes + chosen, sum = 0; /* first the logits of the best so far, in falling order */
    for (int expert = 0; expert < op->in_width; expert++) {
        int rank = min_int(expert, chosen);
        for (; rank > 0 && logits[expert] > best[rank - 1]; rank--)
            if (rank < chosen) best[rank] = best[rank - 1], routes[rank] = routes[rank - 1];
        if (rank < chosen) best[rank] = logits[expert], routes[rank] = (float)expert;
    }
    const float peak = best[0], *rivals = op->renormalize ? best : logits;
    for (int i = 0; i < (op->renormalize ? chosen : op->in_width); i++) sum += expf(rivals[i] - peak);
    for (int rank = 0; rank < chosen; rank++) best[rank] = expf(best[rank] - peak) / sum;
}

void tk_route_gradient(const tk_op *op, float *dx, const float *logits, const float *routes, const float *dy) {
    const int experts = op->width, chosen = op->other_width / 2;
    float peak = -INFINITY, sum = 0, mean = 0;
    for (int expert = 0; expert < experts; expert++)
        if (competes(op, routes, chosen, expert)) peak = fmaxf(peak, logits[expert]);
    for (int expert = 0; expert < experts; expert++) {
        dx[expert] = competes(op, routes, chosen, expert) ? expf(logits[expert] - peak) : 0;
        sum += dx[expert];
        for (int rank = 0; rank < chosen; rank++) mean += routes[rank] == expert ? dx[expert] * dy[chosen + rank] : 0;
    }
    for (int expert = 0; expert < experts; expert++) {
        float own = 0;
        for (int rank = 0; rank < chosen; rank++) own += routes[rank] == expert ? dy[chosen + rank] : 0;
        dx[expert] *= (own - mean / sum) / sum;
    }
}

void tk_weighted_sum(const tk_op *op, float *y, const float *x, const float *routes) {
    const int n = op->width, chosen = op->other_width / 2;
    zero_floats(y, n);
    for (int rank = 0; rank < chosen; rank++, x += n) {
        const float probability = routes[chosen + rank];
        for (int i = 0; i < n; i++) y[i] += x[i] * probability;
    }
}

void tk_weighted_sum_gradient(const tk_op *op, float *dx, const float *x, const float *routes, const float *dy) {
    const int chosen = op->other_width / 2, n = op->in_width / chosen;
    float *by_routes = zero_floats(dx + op->in_width, chosen);
    for (int rank = 0; rank < chosen; rank++, x += n, dx += n) {
        scale_floats(dx, dy, n, routes[chosen + rank]);
        by_routes[chosen + rank] = dot_product(x, dy, n);
    }
}
