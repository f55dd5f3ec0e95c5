/* The gated delta rule. It goes token by token, so that a result cannot depend on where a step begins. */

enum { STRIP_VECTORS = DELTA_STRIP / LANES };

/* Vector v of a row of `width` floats. Lanes past its end read as zero, and are not stored. */
INLINE vf load_within(const float *row, int v, int width) {
    return v * LANES < width ? load_some(row + v * LANES, width - v * LANES) : (vf){0};
}

INLINE void store_within(float *row, int v, int width, vf value) {
    if (v * LANES < width) store_some(row + v * LANES, value, width - v * LANES);
}

/* All tokens, on the `width` columns from `col` on. One pass over S updates it for a token, and multiplies it by that
 * token's query and by the next one's key. */
INLINE void delta_strip(float *strip, const tk_delta *job, int col, const int width) {
    const int dim = job->key_dim;
    vf recalled[STRIP_VECTORS] = {{0}}; /* S^T k */
    for (int i = 0; i < dim; i++) {
        const float *row = strip + i * width;
        for (int at = 0; at < DELTA_STRIP; at += PANEL) prefetch(row, AHEAD + at * sizeof(float));
        unrolled_for (int v = 0; v < STRIP_VECTORS; v++)
            recalled[v] = fmadd(splat(job->keys[i]), load_within(row, v, width), recalled[v]);
    }

    for (int t = 0; t < job->tokens; t++) {
        const int next = min_int(t + 1, job->tokens - 1);
        const float *query = job->queries + t * dim, *key = job->keys + t * dim, *next_key = job->keys + next * dim;
        const float keep = job->keep[t];
        vf change[STRIP_VECTORS], result[STRIP_VECTORS];
        for (int at = 0; at < DELTA_STRIP; at += PANEL) {
            prefetch(job->values[next] + col, at * sizeof(float));
            prefetch(job->results[next] + col, at * sizeof(float));
        }
        unrolled_for (int v = 0; v < STRIP_VECTORS; v++) {
            change[v] = (load_within(job->values[t] + col, v, width) - keep * recalled[v]) * job->beta[t];
            recalled[v] = result[v] = (vf){0};
        }
        twice_unrolled_for (int i = 0; i < dim; i++) {
            float *row = strip + i * width;
            const vf q = splat(query[i]), k = splat(key[i]), next_k = splat(next_key[i]);
            unrolled_for (int v = 0; v < STRIP_VECTORS; v++) {
                const vf updated = fmadd(k, change[v], load_within(row, v, width) * keep);
                store_within(row, v, width, updated);
                result[v] = fmadd(q, updated, result[v]);
                recalled[v] = fmadd(next_k, updated, recalled[v]);
            }
        }
        unrolled_for (int v = 0; v < STRIP_VECTORS; v++) store_within(job->results[t] + col, v, width, result[v]);
    }
}

static void delta(float *state, const tk_delta *job) {
    for (int col = 0; col < job->value_dim; col += DELTA_STRIP) {
        float *strip = state + col * job->key_dim;
        if (col + DELTA_STRIP <= job->value_dim) delta_strip(strip, job, col, DELTA_STRIP);
        else delta_strip(strip, job, col, job->value_dim - col);
    }
}

static void rank_one(const tk_rank_one *job) {
    const int n = job->cols;
    const float keep = job->keep, *across = job->across, *left = job->left, *right = job->right;
    float *row = job->matrix, *sums = left ? zero_floats(job->left_product, n) : NULL;
    for (int r = 0; r < job->rows; r++, row += n) {
        const vf down = splat(job->down[r]), factor = splat(left ? left[r] : 0);
        vf overlap = {0};
        for (int i = 0; i < n; i += LANES) {
            const vf updated = fmadd(down, load_some(across + i, n - i), load_some(row + i, n - i) * keep);
            store_some(row + i, updated, n - i);
            if (left) store_some(sums + i, fmadd(factor, updated, load_some(sums + i, n - i)), n - i);
            if (right) overlap = fmadd(updated, load_some(right + i, n - i), overlap);
        }
        if (right) job->right_product[r] = sum_lanes(overlap);
    }
}
