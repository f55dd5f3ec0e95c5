/* Stochastic rounding, and the optimisers whose state is in blocks. `ternkit._program.reference.compact` has the reasons.
 * The loops have a fixed length and no branches, which lets the compiler vectorise them. */

/* For scalars and vectors alike. SCRAMBLE hashes x in place. CUT drops low bits, rounding stochastically. */
#define SCRAMBLE(x) (x = (x ^ x >> 16) * 0x85EBCA6Bu, x = (x ^ x >> 13) * 0xC2B2AE35u, x ^= x >> 16)
#define CUT(bits, noise, dropped) (((bits) + ((noise) >> (32 - (dropped)))) >> (dropped))

enum { BLOCK = 64 };
#define LEAST_ROOT 1e-15f
#define LEAST_PEAK 1e-18f

typedef struct {
    struct {
        int8_t ratio;
        uint8_t below;
    } records[BLOCK];
    float scale;
    uint32_t top;
} adamw8bit_block;

typedef struct {
    struct {
        int16_t gradient;
        uint16_t variance;
        int16_t estimate;
    } records[BLOCK];
    float scale;
} hc8_block;

INLINE uint32_t noise_key(const tk_update *u) {
    uint32_t key = u->seed + (uint32_t)u->schedule->step;
    SCRAMBLE(key);
    return key;
}

INLINE float block_peak(const float *x) {
    int peak = (int)bits_of(LEAST_PEAK);
    for (int i = 0; i < BLOCK; i++) peak = max_int(peak, (int)(bits_of(x[i]) & 0x7FFFFFFF));
    return float_of(peak);
}

/* Zero below `least`, because denormals are slow. */
INLINE float flushed(float x, float least) { return float_of(bits_of(x) & -(uint32_t)(fabsf(x) >= least)); }
INLINE int nearest(float x) { return (int)(bits_of(x + ROUNDER) - bits_of(ROUNDER)); }

/* These two turn the gradients `g` into steps. */
INLINE void advance_adamw8bit(const tk_update *u, adamw8bit_block *restrict b, float *restrict g,
                              const uint32_t *noise) {
    const float beta1 = u->beta1, beta2 = u->beta2, epsilon = u->epsilon;
    const float unbias1 = u->schedule->unbias[0], unbias2 = u->schedule->unbias[1];
    float m[BLOCK];
    int levels[BLOCK], top = 0;
    for (int i = 0; i < BLOCK; i++) {
        float v = float_of((b->top - b->records[i].below) << 20);
        m[i] = flushed(beta1 * b->records[i].ratio * b->scale * (sqrtf(v) + LEAST_ROOT) + (1 - beta1) * g[i], 1e-30f);
        v = flushed(beta2 * v + (1 - beta2) * g[i] * g[i], 1e-30f);
        levels[i] = (int)CUT(bits_of(v), noise[i], 20);
        top = max_int(top, levels[i]);
        g[i] = m[i] * unbias1 / (sqrtf(v * unbias2) + epsilon);
    }
    for (int i = 0; i < BLOCK; i++) {
        levels[i] = max_int(levels[i], top - 255);
        m[i] /= sqrtf(float_of((uint32_t)levels[i] << 20)) + LEAST_ROOT;
    }
    const float scale = block_peak(m) / 127, factor = 1 / scale;
    for (int i = 0; i < BLOCK; i++) {
        int code = nearest(m[i] * factor + ((int)(noise[i] & 4095) - 2047.5f) * 0x1p-12f);
        b->records[i].ratio = (int8_t)max_int(-127, min_int(code, 127));
        b->records[i].below = (uint8_t)(top - levels[i]);
    }
    b->scale = scale;
    b->top = top;
}

INLINE void advance_hc8(const tk_update *u, hc8_block *restrict b, float *restrict g, const uint32_t *noise) {
    const float beta2 = u->beta2, unbias2 = u->schedule->unbias[1], epsilon = u->epsilon;
    const int gain = (int)u->schedule->gain;
    float estimates[BLOCK], v[BLOCK];
    for (int i = 0; i < BLOCK; i++) {
        float change = flushed(g[i] - b->records[i].gradient * b->scale, LEAST_ROOT);
        float variance = float_of((uint32_t)b->records[i].variance << 15);
        v[i] = flushed(beta2 * variance + (1 - beta2) / 2 * change * change, 1e-30f);
        estimates[i] = b->records[i].estimate * b->scale;
    }
    const float scale = fmaxf(block_peak(g), block_peak(estimates)) / 32767;
    for (int i = 0; i < BLOCK; i++) {
        int z = nearest(g[i] / scale), x = nearest(estimates[i] / scale);
        x += gain * (z - x) / 32768;
        b->records[i].gradient = (int16_t)z;
        b->records[i].variance = (uint16_t)CUT(bits_of(v[i]), noise[i], 15);
        b->records[i].estimate = (int16_t)x;
        float estimate = flushed(x * scale, LEAST_PEAK);
        g[i] = estimate / (sqrtf(v[i] * unbias2 + estimate * estimate) + epsilon);
    }
    b->scale = scale;
}

/* Turns the row of the gradient that starts at element `first` into its step. */
static void advance_blocks(const tk_update *u, size_t first) {
    const uint32_t key = noise_key(u);
    const float clip = u->schedule->clip;
    size_t block = first / u->cols * ceil_div(u->cols, BLOCK);
    for (int k = 0; k < u->cols; k += BLOCK, block++) {
        float g[BLOCK], *gradient = u->gradient + first + k;
        uint32_t noise[BLOCK];
        const int count = min_int(BLOCK, u->cols - k);
        for (int i = 0; i < BLOCK; i += LANES)
            store(g + i, i < count ? (vi)(load_some(gradient + i, count - i) * clip) : (vi){0});
        for (int i = 0; i < BLOCK; i++) {
            uint32_t hash = key + (uint32_t)(first + k + i);
            SCRAMBLE(hash);
            noise[i] = SCRAMBLE(hash); /* the first hash rounds the weight */
        }
        if (u->optimizer == TK_HC8) advance_hc8(u, (hc8_block *)u->moments[0] + block, g, noise);
        else advance_adamw8bit(u, (adamw8bit_block *)u->moments[0] + block, g, noise);
        for (int i = 0; i < count; i += LANES) store_some(gradient + i, load_f32(g + i), count - i);
    }
}
