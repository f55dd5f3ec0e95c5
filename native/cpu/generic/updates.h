/* Kernels that change weights. `ternkit._program.reference.updates` has the same formulas in numpy. */
#include "blocks.h"

/* Writes whole vectors: `codes` must reach to a multiple of 16. */
static void encode(uint8_t *codes, const float *latents, int n, float scale, int format) {
    const float threshold = fabsf(scale) / 2, lowest = lowest_value(format), highest = highest_value(format);
    for (int i = 0; i < n; i += LANES) {
        vf x = load_some(latents + i, n - i);
        vi code = (x < -threshold) - (x > threshold); /* a true comparison is -1 */
        if (format != TK_TRITS) {
            x = -max_f32(-max_f32(x / (scale ? scale : 1), splat(lowest)), splat(-highest));
            code = (vi)((vu)(x + ROUNDER) << 24) >> 24;
        } else if (scale < 0) {
            code = -code;
        }
        store_i8(codes + i, code + code_offset(format));
    }
}

INLINE vf square_root(vf x) {
    unrolled_for (int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
    return x;
}

/* A moment in f16 is stored times `factor`. */
INLINE vf load_moment(const void *array, size_t i, int left, int format, float factor) {
    return format == TK_F32 ? load_some((const float *)array + i, left)
                            : load_some_as((const uint16_t *)array + i, left, TK_F16) * (1 / factor);
}

typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE void store_halves(void *array, size_t i, int left, vu bits) {
    halves stored = __builtin_convertvector(bits, halves);
    if (left >= LANES) memcpy((uint16_t *)array + i, &stored, sizeof stored);
    else memcpy((uint16_t *)array + i, &stored, (size_t)left * 2);
}

/* Returns x as it is stored. */
INLINE vf store_moment(void *array, size_t i, int left, int format, float factor, vf x) {
    if (format == TK_F32) {
        store_some((float *)array + i, flush_below(x, 1e-30f), left);
        return x;
    }
    x = round_f16(x * factor);
    vf size = absolute(x); /* what follows is to_half, on a value that f16 holds */
    vi bits = choose(size < 0x1p-14f, (vi)(size + 0.5f) - (vi)splat(0.5f), ((vi)size >> 13) - (112 << 10));
    store_halves(array, i, left, (vu)bits | ((vu)x >> 16 & 0x8000));
    return x * (1 / factor);
}

/* AdamWQuant's moments are f16 under a scale per row that bounds them from above. */
static void rescale_row(const tk_update *u, size_t first, float before[2], float after[2]) {
    vf peaks = {0};
    for (int i = 0; i < u->cols; i += LANES)
        peaks = max_f32(peaks, absolute(load_some(u->gradient + first + i, u->cols - i)));
    const float peak = largest_lane(peaks) * u->schedule->clip;
    for (int m = 0; m < 2; m++) {
        float *scale = (float *)u->moments[2 + m] + first / u->cols, beta = m ? u->beta2 : u->beta1;
        before[m] = 1 / fmaxf(*scale, 1e-24f);
        *scale = fmaxf(beta * *scale + 1.02f * (1 - beta) * (m ? peak * peak : peak), 1e-24f);
        after[m] = 1 / *scale;
    }
}

/* Muon only leaves its direction in the gradient; optimizers.c goes on from there. */
INLINE void update_as(const tk_update *job, size_t first, int n, const int optimizer, const int bf16) {
    const tk_update u = *job;
    const float rate = u.rate * u.schedule->rate, unbias[2] = {u.schedule->unbias[0], u.schedule->unbias[1]};
    const float clip = optimizer == TK_GIVEN_STEP ? 1 : u.schedule->clip;
    const uint32_t key = bf16 ? noise_key(job) : 0;
    /* The factors of moments in f16, as they were stored and as they will be. */
    float before[2] = {4096, 4096 * 4096}, after[2] = {4096, 4096 * 4096};
    if (optimizer == TK_ADAMWQUANT) rescale_row(job, first, before, after);
    for (size_t i = first; n > 0; i += LANES, n -= LANES) {
        vf weight = bf16 ? load_some_as((uint16_t *)u.weight + i, n, TK_BF16) : load_some((float *)u.weight + i, n);
        vf g = load_some(u.gradient + i, n) * clip;
        if (optimizer <= TK_ADAM) g += weight * u.decay;
        vf step = g;
        if (optimizer != TK_SGD && optimizer != TK_GIVEN_STEP) {
            vf m = load_moment(u.moments[0], i, n, u.moment_format, before[0]) * u.beta1;
            m += optimizer == TK_SGD_MOMENTUM ? g : g * (1 - u.beta1);
            step = store_moment(u.moments[0], i, n, u.moment_format, after[0], m);
        }
        if (optimizer == TK_MUON) {
            store_some(u.gradient + i, step * u.beta1 + g * (1 - u.beta1), n);
            continue;
        }
        if (optimizer >= TK_ADAM && optimizer != TK_GIVEN_STEP) {
            vf v = load_moment(u.moments[1], i, n, u.moment_format, before[1]) * u.beta2;
            v = store_moment(u.moments[1], i, n, u.moment_format, after[1], v + g * g * (1 - u.beta2));
            step = step * unbias[0] / (square_root(v * unbias[1]) + u.epsilon);
        }
        weight -= (optimizer > TK_ADAM ? step + weight * u.decay : step) * rate;
        if (bf16) {
            vu noise = (vu)lane_numbers() + (key + (uint32_t)i);
            SCRAMBLE(noise);
            store_halves(u.weight, i, n, CUT((vu)weight, noise, 16));
        } else {
            store_some((float *)u.weight + i, weight, n);
        }
        store_some(u.gradient + i, (vf){0}, n);
    }
}

static void update(const tk_update *u, size_t first, int n) {
    const int bf16 = u->weight_format == TK_BF16;
    if (u->optimizer == TK_ADAMW8BIT || u->optimizer == TK_HC8) advance_blocks(u, first);
    if (u->optimizer >= TK_ADAMW8BIT) update_as(u, first, n, TK_GIVEN_STEP, bf16);
    else if (u->optimizer == TK_ADAMW && !bf16) update_as(u, first, n, TK_ADAMW, 0);
    else update_as(u, first, n, u->optimizer, bf16);
}
