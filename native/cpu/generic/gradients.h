/* Kernels of the loss and of the backward pass, on one row of floats. */

static void norm_gradient(float *dx, const float *x, const float *dy, const float *gain, int n, float epsilon,
                          int centre) {
    const float mean = centre ? moment(x, n, 0, 0) / n : 0, factor = 1.0f / sqrtf(moment(x, n, mean, 1) / n + epsilon);
    vf sums = {0}, overlaps = {0};
    for (int i = 0; i < n; i += LANES) {
        vf g = load_some(dy + i, n - i) * load_some(gain + i, n - i);
        sums += g;
        overlaps = fmadd(g, load_some(x + i, n - i) - mean, overlaps);
    }
    const float shift = centre ? sum_lanes(sums) / n : 0, slope = sum_lanes(overlaps) / n * factor * factor;
    for (int i = 0; i < n; i += LANES) {
        vf g = load_some(dy + i, n - i) * load_some(gain + i, n - i);
        store_some(dx + i, (g - shift - (load_some(x + i, n - i) - mean) * slope) * factor, n - i);
    }
}

static void activate_gradient(float *dx, const float *x, const float *dy, const float *up, int n, int function) {
    for (int i = 0; i < n; i += LANES) {
        vf value = load_some(x + i, n - i), slope;
        if (function == TK_RELU2) {
            slope = (vf)((vi)(value + value) & ~(value < 0.0f));
        } else {
            vf open = 1.0f / (1.0f + exponential(-gate(value, 1, function)));
            slope = open * (1.0f + gate(value, 3, function) * (1.0f - open));
        }
        slope *= load_some(dy + i, n - i);
        store_some(dx + i, up ? slope * load_some(up + i, n - i) : slope, n - i);
    }
}

/* Both arrays reach to a multiple of 16, and the weights there are zero. */
static void softmax_gradient(float *weights, float *gradient, int n, float sum, float scale) {
    vf overlaps = {0};
    for (int i = 0; i < n; i += LANES) {
        vf weight = load_f32(weights + i) * (1 / sum);
        overlaps = fmadd(weight, load_f32(gradient + i), overlaps);
        store(weights + i, (vi)weight);
    }
    const float mean = sum_lanes(overlaps);
    for (int i = 0; i < n; i += LANES)
        store(gradient + i, (vi)(load_f32(weights + i) * (load_f32(gradient + i) - mean) * scale));
}

static float log_sum_exp(const float *x, int n) {
    vf peaks = splat(x[0]), sums = {0};
    for (int i = 0; i < n; i += LANES)
        peaks = max_f32(peaks, (vf)choose(lane_numbers() < n - i, (vi)load_some(x + i, n - i), (vi)peaks));
    const float peak = largest_lane(peaks);
    for (int i = 0; i < n; i += LANES)
        sums += (vf)((vi)exponential(load_some(x + i, n - i) - peak) & (lane_numbers() < n - i));
    return peak + logf(sum_lanes(sums));
}

/* Zeroes values below `least`: they could lead to denormals, which are often slow. */
INLINE vf flush_below(vf x, float least) { return (vf)((vi)x & ~(absolute(x) < least)); }

static void scaled_exp(float *y, const float *x, int n, float shift, float scale) {
    for (int i = 0; i < n; i += LANES)
        store_some(y + i, flush_below(exponential(load_some(x + i, n - i) - shift), 1e-20f) * scale, n - i);
}

static void add_product(float *y, const float *a, const float *b, int n) {
    for (int i = 0; i < n; i += LANES) {
        vf sum = load_some(y + i, n - i), factor = b ? load_some(b + i, n - i) : splat(1);
        store_some(y + i, fmadd(load_some(a + i, n - i), factor, sum), n - i);
    }
}

static float magnitude(const float *x, int n, int squared) {
    if (squared) return moment(x, n, 0, 1);
    vf sums = {0};
    for (int i = 0; i < n; i += LANES) sums += absolute(load_some(x + i, n - i));
    return sum_lanes(sums);
}
