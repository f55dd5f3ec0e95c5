/* Products of floats rounded to 16-bit integers, two to a lane: twice the speed of f32 sums.
 * Of `depth` values that share a scale, value k is paired with value k + depth / 2. */

enum { PAIR_PEAK = 2896 }; /* GEMM_DEPTH products of this size just fit 31 bits */

/* Magnitudes order as their bits do, and so a NaN reaches the scale. */
INLINE vi larger_bits(vi peak, vf x) {
    vi bits = (vi)x & 0x7fffffff;
    return choose(bits > peak, bits, peak);
}

/* Rounds both to 16 bits, `low` into the low half of a lane. */
INLINE vi paired(vf low, vf high, vf inverse) {
    const vf shifter = splat(ROUNDER);
    return (vi)(((vu)fmadd(low, inverse, shifter) & 0xffff) | (vu)fmadd(high, inverse, shifter) << 16);
}

static void pair_row(float *x, int depth) {
    vi peaks = (vi)splat(1e-30f);
    for (int k = 0; k < depth; k += LANES) peaks = larger_bits(peaks, load_f32(x + k));
    int32_t bits = peaks[0];
    for (int i = 1; i < LANES; i++) bits = peaks[i] > bits ? peaks[i] : bits;
    const vf peak = (vf)splat_int(bits);
    for (int k = 0; k < depth / 2; k += LANES)
        store(x + k, paired(load_f32(x + k), load_f32(x + depth / 2 + k), (float)PAIR_PEAK / peak));
    x[depth / 2] = peak[0] / PAIR_PEAK;
}

INLINE void pair_columns_of(float *x, int depth, const int width) {
    unrolled_for (int i = 0; i < width; i += LANES) {
        float *low = x + i, *high = low + depth / 2 * width;
        vi even = (vi)splat(1e-30f), odd = even;
        for (int k = 0; k < depth / 2 * width; k += width) {
            even = larger_bits(even, load_f32(low + k));
            odd = larger_bits(odd, load_f32(high + k));
        }
        const vf peak = (vf)larger_bits(even, (vf)odd), inverse = (float)PAIR_PEAK / peak;
        for (int k = 0; k < depth / 2 * width; k += width)
            store_some(low + k, (vf)paired(load_f32(low + k), load_f32(high + k), inverse), width - i);
        store_some(high, peak / (float)PAIR_PEAK, width - i);
    }
}

static void pair_columns(float *x, int depth, int width) {
    if (width == PANEL) pair_columns_of(x, depth, PANEL);
    else pair_columns_of(x, depth, SLIVER);
}

/* strip_block on pairs. */
INLINE void pair_block(const tk_strip *job, int strip, int first, const int strips, const int rows,
                       const size_t a_stride) {
    const int across = strips * PER_LINE;
    const size_t a_step = job->a.step, b_apart = job->b_apart;
    const float *a = job->a.at + first * a_stride, *b = (const float *)job->b + strip * b_apart;
    vi sums[STRIP_ROWS][WIDEST];
    unrolled_for (int r = 0; r < rows; r++)
        unrolled_for (int v = 0; v < across; v++) sums[r][v] = (vi){0};
    twice_unrolled_for (int k = job->depth / 2; k; k--, a += a_step, b += PANEL) {
        unrolled_for (int r = 0; r < rows; r++) {
            int32_t pair;
            memcpy(&pair, a + r * a_stride, sizeof pair);
            unrolled_for (int v = 0; v < across; v++) {
                sums[r][v] = dot_pairs(sums[r][v], load(b + across_strips(v, b_apart)), splat_int(pair));
                PIN(sums[r][v]);
            }
        }
    }
    const tk_rows all = {job->c.at + strip * job->c_apart, job->c.stride};
    unrolled_for (int r = 0; r < rows; r++) {
        unrolled_for (int v = 0; v < across; v++) { /* a and b point to their scales */
            float *c = all.at + (first + r) * all.stride + across_strips(v, job->c_apart);
            PIN(sums[r][v]); /* or GCC keeps a second copy of each sum, in another type, all through the loop */
            vf sum = to_floats(sums[r][v]) * load_f32(b + across_strips(v, b_apart));
            store(c, (vi)fmadd(sum, splat(a[r * a_stride]), job->accumulate ? load_f32(c) : (vf){0}));
        }
    }
}

INLINE void pair_rows(const tk_strip *job, int s, const int strips, const size_t a_stride) {
    int r = 0;
    for (; r + STRIP_ROWS <= job->rows; r += STRIP_ROWS) pair_block(job, s, r, strips, STRIP_ROWS, a_stride);
    for (; r + 4 <= job->rows; r += 4) pair_block(job, s, r, strips, 4, a_stride);
    for (; r < job->rows; r++) pair_block(job, s, r, strips, 1, a_stride);
}

INLINE void pair_strip_as(const tk_strip *job, const size_t a_stride) {
    int s = 0;
    for (; ABREAST > 1 && s + ABREAST <= job->strips; s += ABREAST) pair_rows(job, s, ABREAST, a_stride);
    for (; s < job->strips; s++) pair_rows(job, s, 1, a_stride);
}

static void pair_strip(const tk_strip *job) {
    if (job->a.stride == 1) pair_strip_as(job, 1);
    else pair_strip_as(job, SLIVER_STRIDE);
}
