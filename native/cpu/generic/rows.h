/* Kernels on one row of floats. */

/* e^x within 2 ulp. Results below e^-80 are zero, which keeps denormals out of later sums. */
INLINE vf exponential(vf x) {
    vi vanishes = x < -80.0f;
    x = (vf)choose(x > 88.0f, (vi)splat(88.0f), (vi)x);
    vf rounded = fmadd(x, splat(1.44269504f), splat(ROUNDER)), n = rounded - ROUNDER;
    /* ln 2 in two parts; n times the first is exact. */
    vf r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), x));
    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    vf series = splat(1.0f / 5040);
    unrolled_for (int i = 0; i < 7; i++) series = fmadd(series, r, splat(taylor[i]));
    vf power = (vf)(((vu)rounded + 127) << 23); /* 2^n */
    return (vf)((vi)(series * power) & ~vanishes);
}

INLINE vf absolute(vf x) { return (vf)((vi)x & 0x7FFFFFFF); }

/* from_half(to_half(x)). Adding 2^13 times x's power of two drops the bits that f16 lacks. */
INLINE vf round_f16(vf x) {
    vf size = (vf)choose(absolute(x) > 65504.0f, (vi)splat(65504.0f), (vi)absolute(x));
    vf shifter = max_f32((vf)((vi)size & 0x7F800000), splat(0x1p-14f)) * 0x1p13f;
    return (vf)((vu)((size + shifter) - shifter) | ((vu)x & 0x80000000u));
}

static void round_values(float *y, const float *x, int n, int format, int block) {
    for (int start = 0; start < n; start += block) {
        const int end = min_int(start + block, n);
        const float factor = format == TK_I8 ? int8_factor(x + start, end - start) : 1, scale = 1 / factor;
        for (int i = start; i < end; i += LANES) {
            vf value = load_some(x + i, end - i);
            value = format == TK_I8 ? ((value * factor + ROUNDER) - ROUNDER) * scale : round_f16(value);
            store_some(y + i, value, end - i);
        }
    }
}

static void add(float *y, const float *a, const float *b, int n) {
    for (int i = 0; i < n; i += LANES) store_some(y + i, load_some(a + i, n - i) + load_some(b + i, n - i), n - i);
}

/* The sum of x - mean, or of its squares. Four chains hide the latency of additions. */
INLINE float moment(const float *x, int n, float mean, const int squared) {
    vf sums[4] = {{0}};
    int i = 0;
    for (; i + 4 * LANES <= n; i += 4 * LANES) {
        unrolled_for (int c = 0; c < 4; c++) {
            vf d = load_f32(x + i + c * LANES) - mean;
            sums[c] = squared ? fmadd(d, d, sums[c]) : sums[c] + d;
        }
    }
    float total = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; i < n; i++) total += squared ? (x[i] - mean) * (x[i] - mean) : x[i] - mean;
    return total;
}

static void norm(float *y, const float *x, const float *gain, const float *shift, int n, float epsilon, int centre) {
    float mean = centre ? moment(x, n, 0, 0) / n : 0;
    float factor = 1.0f / sqrtf(moment(x, n, mean, 1) / n + epsilon);
    for (int i = 0; i < n; i += LANES) {
        vf value = (load_some(x + i, n - i) - mean) * factor * load_some(gain + i, n - i);
        store_some(y + i, shift ? value + load_some(shift + i, n - i) : value, n - i);
    }
}

/* All activations but TK_RELU2 are x * sigmoid(gate(x, 1)). gate(x, 3) is x times that gate's slope. */
INLINE vf gate(vf x, float cubes, int function) {
    if (function == TK_TANH_GELU) return x * 1.59576912f * (1.0f + x * x * (0.044715f * cubes));
    return x * (function == TK_GELU ? 1.702f : 1.0f);
}

static void activate(float *y, const float *x, const float *up, int n, int function) {
    for (int i = 0; i < n; i += LANES) {
        vf value = load_some(x + i, n - i);
        if (function == TK_RELU2) {
            value = (vf)((vi)value & ~(value < 0.0f));
            value *= value;
        } else {
            value /= 1.0f + exponential(-gate(value, 1, function));
        }
        store_some(y + i, up ? value * load_some(up + i, n - i) : value, n - i);
    }
}

static void sigmoid(float *y, const float *x, int n) {
    for (int i = 0; i < n; i += LANES) store_some(y + i, 1.0f / (1.0f + exponential(-load_some(x + i, n - i))), n - i);
}

/* Replaces each two lanes that are `apart` by their sum and their difference. */
INLINE vf butterfly_lanes(vf x, const int apart) {
    vf other, sign;
    unrolled_for (int i = 0; i < LANES; i++) other[i] = x[i ^ apart], sign[i] = i & apart ? -1 : 1;
    return fmadd(x, sign, other);
}

/* Two stages of butterflies at once, or one, on vectors that are `apart` floats apart. */
INLINE void butterflies(float *y, int n, int apart, const int ways) {
    for (int start = 0; start < n; start += ways * apart) {
        for (float *at = y + start; at < y + start + apart; at += LANES) {
            vf v[4];
            unrolled_for (int i = 0; i < ways; i += 2) {
                const vf a = load_f32(at + i * apart), b = load_f32(at + (i + 1) * apart);
                v[i] = a + b;
                v[i + 1] = a - b;
            }
            unrolled_for (int i = 0; i < ways; i++)
                store(at + i * apart, (vi)(ways == 2 ? v[i] : i < 2 ? v[i] + v[i + 2] : v[i - 2] - v[i]));
        }
    }
}

/* The fast Walsh-Hadamard transform: log2(block) stages of butterflies, first within vectors and then across them. */
static void hadamard(float *y, const float *x, const float *signs, int n, int block, int inverse) {
    const float scale = 1 / sqrtf((float)block);
    for (int i = 0; i < n; i += LANES) {
        vf value = load_some(x + i, n - i) * scale;
        if (!inverse) value *= load_some(signs + i, n - i);
        unrolled_for (int stage = 0; stage < __builtin_ctz(LANES); stage++)
            if (1 << stage < block) value = butterfly_lanes(value, 1 << stage);
        store_some(y + i, value, n - i);
    }
    int apart = LANES;
    for (; 4 * apart <= block; apart *= 4) butterflies(y, n, apart, 4);
    if (apart < block) butterflies(y, n, apart, 2);
    for (int i = 0; inverse && i < n; i++) y[i] *= signs[i];
}

/* Rotates the first `rotated` columns of each head, and copies the others. */
static void rope(float *y, const float *x, const float *cos_sin, int n, int head_dim, int rotated, int backwards) {
    int half = rotated / 2;
    for (int head = 0; head < n; head += head_dim) {
        for (int i = rotated; i < head_dim; i++) y[head + i] = x[head + i];
        for (int i = 0; i < half; i += LANES) {
            int left = half - i;
            vf a = load_some(x + head + i, left), b = load_some(x + head + half + i, left);
            vf cosine = load_some(cos_sin + i, left);
            vf sine = load_some(cos_sin + half + i, left) * (backwards ? -1.0f : 1.0f);
            store_some(y + head + i, a * cosine - b * sine, left);
            store_some(y + head + half + i, b * cosine + a * sine, left);
        }
    }
}

/* All three arrays reach to a multiple of 16; the scores between n and there become zero. */
static float softmax(float *scores, int n, int seen, float scale, float slope, const float *before,
                     const float *after) {
    const int padded = (int)round_up(n, PANEL);
    vf peaks = splat(-INFINITY), sums = {0};
    for (int i = 0; i < padded; i += LANES) {
        vi distance = lane_numbers() + (i - n + 1);
        vf score = before ? load_f32(scores + i) * load_f32(before + i) : load_f32(scores + i);
        score = fmadd(to_floats(distance), splat(slope), score * scale);
        score = (vf)choose((vu)-distance >= (uint32_t)seen, (vi)splat(-INFINITY), (vi)score);
        peaks = max_f32(peaks, score);
        store(scores + i, (vi)score);
    }
    const float peak = largest_lane(peaks);
    for (int i = 0; i < padded; i += LANES) {
        vf weight = exponential(load_f32(scores + i) - peak);
        sums += weight;
        store(scores + i, after ? (vi)(weight * load_f32(after + i)) & (weight != 0.0f) : (vi)weight);
    }
    return sum_lanes(sums);
}

/* Reads the four quarters side by side. The result only keeps the loads from being optimised away. */
static uint32_t stream(const void *data, size_t bytes) {
    vu sum = {0};
    for (size_t i = 0; i < bytes / 4; i += LINE) {
        unrolled_for (int part = 0; part < 4; part++) {
            const char *line = (const char *)data + part * (bytes / 4) + i;
            prefetch(line, AHEAD / 2);
            sum ^= (vu)load(line);
        }
    }
    return sum[0];
}
