/* Builds the tier TIER from the primitives of one instruction set:
 *
 *   fmadd, max_f32, load_f16, load_bf16, load_i8, store_i8
 *   zip_bytes(a, b, high)   interleaves the low or high halves of each 16 bytes; zip_pairs does so two bytes at a time
 *   dot_add(vd, codes, x)   adds the products of codes below 16 and signed bytes
 *   dot_total(vd)           the sum of each 32-bit lane's products
 *   dot_i8(vi, w, x)        adds the products of w + I8_ZERO and x, both signed bytes
 *   dot_pairs(vi, a, b)     adds the products of signed 16-bit pairs; only with DOT_PAIRS
 *   FUSED_DOT               1 if one instruction does dot_add and vd has 32-bit lanes
 *   DOT_TOKENS, STRIP_ROWS  tile heights that fit the registers
 *   ABREAST                 optional: the tile's width, in panels or strips
 *   TABLE_FROM              see tk_tier
 *   PERMUTE_KERNEL          optional: the header that defines `permute`
 *   BASE3                   optional, with FUSED_DOT: defined if a core multiplies base-3 bytes as fast as they come
 *   TILE_KERNEL             optional: the one that defines `dot_by_tiles`, which then stands in for `dot` */

INLINE vf load_as(const void *p, int format) {
    return format == TK_F32    ? load_f32(p)
           : format == TK_F16  ? load_f16(p)
           : format == TK_BF16 ? load_bf16(p)
                               : load_i8(p);
}

/* Loads and stores of at most `left` elements; missing lanes read as zero. */
INLINE vf load_some_as(const void *p, int left, int format) {
    if (__builtin_expect(left >= LANES, 1)) return load_as(p, format);
    char padded[VECTOR_BYTES] = {0};
    memcpy(padded, p, (size_t)left * format_bits(format) / 8);
    return load_as(padded, format);
}

INLINE vf load_some(const float *p, int left) { return load_some_as(p, left, TK_F32); }

INLINE void store_some(float *p, vf v, int left) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(p, (vi)v);
    } else {
        float all[LANES];
        store(all, (vi)v);
        memcpy(p, all, (size_t)left * sizeof(float));
    }
}

INLINE vi lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
}

typedef float v4 __attribute__((vector_size(16)));
typedef int32_t v4i __attribute__((vector_size(16)));

/* Stores the columns of a square of words as rows, `stride` words apart. */
INLINE void store_transposed(float *to, size_t stride, const v4 in[4]) {
    const v4i a = SHUFFLE(v4i, in[0], in[1], 0, 4, 1, 5), b = SHUFFLE(v4i, in[2], in[3], 0, 4, 1, 5);
    const v4i c = SHUFFLE(v4i, in[0], in[1], 2, 6, 3, 7), d = SHUFFLE(v4i, in[2], in[3], 2, 6, 3, 7);
    const v4i out[4] = {SHUFFLE(v4i, a, b, 0, 1, 4, 5), SHUFFLE(v4i, a, b, 2, 3, 6, 7), SHUFFLE(v4i, c, d, 0, 1, 4, 5),
                        SHUFFLE(v4i, c, d, 2, 3, 6, 7)};
    unrolled_for (int i = 0; i < 4; i++) memcpy(to + i * stride, &out[i], sizeof(v4));
}

/* to (cols, rows) = from (rows, cols) transposed, in 32-bit words. 4 divides both sides. */
INLINE void transpose(void *to, const void *from, const int rows, const int cols) {
    for (int col = 0; col < cols; col += 4) {
        unrolled_for (int r = 0; r < rows; r += 4) {
            v4 in[4];
            unrolled_for (int i = 0; i < 4; i++) memcpy(&in[i], (const float *)from + (r + i) * cols + col, sizeof(v4));
            store_transposed((float *)to + col * rows + r, rows, in);
        }
    }
}

INLINE float sum_lanes(vf v) {
    v4 parts[LANES / 4];
    memcpy(parts, &v, sizeof v);
    unrolled_for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

INLINE float largest_lane(vf v) {
    float peak = v[0];
    for (int i = 1; i < LANES; i++) peak = v[i] > peak ? v[i] : peak;
    return peak;
}

/* Vector v of a panel's 16 scales. */
INLINE vf load_scales(const char *scales, int v, int format) {
    if (format == TK_F32) return load_f32(scales + v * VECTOR_BYTES);
    return format == TK_F16 ? load_f16(scales + v * LANES * 2) : load_bf16(scales + v * LANES * 2);
}

/* A prefetch may point past the end of an array; pointer arithmetic may not. */
INLINE void prefetch(const void *p, size_t ahead) { __builtin_prefetch((const void *)((uintptr_t)p + ahead)); }
INLINE void prefetch_far(const void *p, size_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)p + ahead), 0, 2);
} /* to L2 */

/* How far ahead of a stream from memory to fetch, in bytes. */
#ifndef AHEAD
#define AHEAD 2048
#endif

/* For a stream of weights. With FAR_AHEAD they go to L2 first, which can wait for more lines at once than L1. */
INLINE void prefetch_stream(const void *p, size_t skip) {
#ifdef FAR_AHEAD
    prefetch_far(p, skip + FAR_AHEAD);
    prefetch(p, skip + AHEAD / 2);
#else
    prefetch(p, skip + AHEAD);
#endif
}

/* The order in which to read the lines of a row whose neighbours are skipped. A processor that sees them read in
 * sequence fetches on into the neighbours: on a Zen 4, rows of 10 lines take 62 ns so, and 45 in this order.
 * In some turns the line is past the row's end. */
INLINE int turns_for(int lines) { return (int)round_up(lines, 16); }
INLINE int line_in_turn(int turn) {
    static const uint8_t order[16] = {5, 13, 0, 9, 15, 2, 11, 7, 1, 14, 4, 8, 12, 3, 10, 6};
    return turn / 16 * 16 + order[turn % 16];
}

/* How many panels or strips a tile takes side by side, so that they share each load of an input. */
#ifndef ABREAST
#define ABREAST 1
#endif
enum { WIDEST = ABREAST * PER_LINE }; /* the most vectors in a row of a tile */

#include "dot.h"
#include "floats.h"
#include "rows.h"
#include "delta.h"
#include "table.h"
#include "sparse.h"
#include "gradients.h"
#include "updates.h"
#include "merge.h"
#ifdef DOT_PAIRS
#include "pairs.h"
#endif
#ifdef PERMUTE_KERNEL
#include PERMUTE_KERNEL
#endif
#ifdef BASE3
#include "base3.h"
#endif
#ifdef TILE_KERNEL
#include TILE_KERNEL
#endif

const tk_tier TIER = {
    .name = TIER_NAME,
    .abreast = ABREAST,
#ifndef TILE_KERNEL
    .skips_in_batches = FUSED_DOT && VECTOR_BYTES == LINE,
#endif
    .round_row = round_row,
#ifdef TILE_KERNEL
    .dot = dot_by_tiles,
#elif defined(BASE3)
    .dot = dot_in_any_order,
    .reorder[TK_BASE3] = reorder_base3,
#else
    .dot = dot,
#endif
    .dot_halves = dot_halves,
    .gather_panel = gather_panel,
    .table_from = TABLE_FROM,
    .interleave = interleave,
    .table = table,
#ifdef PERMUTE_KERNEL
    .permute = permute,
#endif
    .reorder[TK_BY_ROW] = reorder_rows,
    .reorder[TK_BY_COLUMN] = reorder_columns,
    .sum_rows = sum_rows,
    .sum_columns = sum_columns,
    .scale_sums = scale_sums,
    .dense = dense,
    .strip = strip,
#ifdef DOT_PAIRS
    .pair_strip = pair_strip,
    .pair_row = pair_row,
    .pair_columns = pair_columns,
#endif
    .unpack = unpack,
    .unpack_rows = unpack_rows,
    .cut_strips = cut_strips,
    .round_values = round_values,
    .add = add,
    .norm = norm,
    .activate = activate,
    .rope = rope,
    .sigmoid = sigmoid,
    .hadamard = hadamard,
    .softmax = softmax,
    .stream = stream,
    .delta = delta,
    .rank_one = rank_one,
    .norm_gradient = norm_gradient,
    .activate_gradient = activate_gradient,
    .softmax_gradient = softmax_gradient,
    .log_sum_exp = log_sum_exp,
    .scaled_exp = scaled_exp,
    .add_product = add_product,
    .magnitude = magnitude,
    .encode = encode,
    .merge = merge,
    .update = update,
};
