/* What a tier provides. Kernels neither allocate nor start threads.
 *
 * A token's result never depends on which kernel of a tier computed it or on its neighbours:
 * integer sums are exact, and every float reduction has one fixed order. */
#ifndef TK_KERNELS_H
#define TK_KERNELS_H
#include "scalar.h"
#include "split.h"

enum {
    PANEL = 16,     /* rows of a weight panel; keys of a cache block */
    LINE = 64,      /* bytes */
    DENSE_ROWS = 4, /* stored rows that `dense` reads side by side */

    DELTA_STRIP = 32, /* columns of a delta rule's state that stay in L1 while tokens pass */

    GEMM_DEPTH = 256,                   /* of a pass: one strip of b, GEMM_DEPTH x 16 floats, stays in L1 */
    SLIVER = 12,                        /* rows of a multiplied by it at a time; every tier's tile divides this */
    SLIVER_STRIDE = GEMM_DEPTH + PANEL, /* an odd number of lines spreads rows over cache sets */
    MOST_ABREAST = 2,                   /* panels or strips in any tier's tile */

    TABLE_TOKENS = 32, /* tokens that share the lookup tables */
    TABLE_ROWS = 1792, /* most rows of one table product: their sums must stay in L2 */

    PERMUTE_FROM = 64,   /* fewest tokens worth decoding the weights for */
    PERMUTE_STEP = 128,  /* rows of its tile, and its shortest segment */
    PERMUTE_ROWS = 3456, /* most rows of one product: their indices must stay in L2 */

    BASE3_BLOCK = 128,            /* inputs that share a digit's place */
    BASE3_STEP = 5 * BASE3_BLOCK, /* inputs that share bytes */
    SPARSE_STEP = 256,            /* trits in a line, which divides the length of a row or column that lies together */
    MOST_SPARSE_LINES = 64,       /* in one of them */
    ROWS_AHEAD = 8,               /* in a list, by which fetching from memory is ahead */
    COLUMNS_AHEAD = 16,           /* likewise */

    TABLE_SCRATCH = 32768 + TABLE_ROWS * TABLE_TOKENS * 6, /* bytes: the tables, then 16-bit sums and f32 totals */
    PERMUTE_SCRATCH = 20480 + PERMUTE_ROWS * 160,          /* bytes: the tables, then each row's sums and indices */
};

/* Inputs rounded to -127..127 and padded with zeros to the weights' depth. */
typedef struct {
    int depth, segment, segments;
    int8_t *codes; /* (tokens, depth) */
    float *scales; /* (tokens, segments) */
    int32_t *sums; /* (tokens, segments): cancel the offset of unsigned weight codes */
} tk_rounded;

/* A rectangle of the product y (tokens, rows). */
typedef struct {
    int first_row, end_row; /* first_row is a multiple of PANEL for panels */
    int first_token, end_token;
    const float *bias;
    float *y;
} tk_tile;

/* Adds some columns of a matrix in TK_BY_COLUMN, times one token's inputs, to every row's sum. */
typedef struct {
    const char *block;
    int lines, count;     /* of a column; of columns */
    const int *offsets;   /* theirs in the block, in bytes. COLUMNS_AHEAD + 4 more are valid */
    const int8_t *inputs; /* one for each, and then four zeros */
    int32_t *sums;
    /* NULL if the columns must come from memory. Otherwise they are in the cache, and the kernel fetches the next
     * block from here on, `stream_step` bytes for each line that it reads. */
    const char *stream;
    size_t stream_step;
} tk_columns;

/* Element (r, k) is at[r * stride + k]. */
typedef struct {
    float *at;
    size_t stride;
} tk_rows;

/* Element (r, k) is at[r * stride + k * step], so a stride of 1 transposes. */
typedef struct {
    const float *at;
    size_t stride, step;
} tk_view;

/* For each of `strips`: c (rows, 16) = a (rows, depth) b (depth, 16), added to c's own values if `accumulate`. */
typedef struct {
    tk_rows c;
    tk_view a;
    const void *b;
    int rows, depth, b_format, accumulate, strips;
    size_t c_apart, b_apart; /* from one strip to the next, in elements */
} tk_strip;

/* Consecutive tokens of one sequence, for one head of the delta rule. */
typedef struct {
    int tokens, key_dim, value_dim;
    const float *queries, *keys; /* (tokens, key_dim), normalised */
    const float *keep, *beta;    /* (tokens): the share of the state that stays, and the rate of the correction */
    const float *const *values;  /* a row for each token */
    float *const *results;
} tk_delta;

/* matrix (rows, cols) = keep * matrix + outer(down, across). Then the products of the result that have an operand. */
typedef struct {
    float *matrix;
    int rows, cols;
    float keep;
    const float *down, *across;
    const float *left, *right;           /* (rows) and (cols), or NULL */
    float *left_product, *right_product; /* left^T matrix (cols), and matrix right (rows) */
} tk_rank_one;

typedef struct {
    const char *name;
    int skips_in_batches; /* `sum_columns`, a token at a time, beats the dense kernels on several tokens too */
    int abreast;          /* panels or strips that `dot` and `strip` take side by side: at most MOST_ABREAST */

    /* ---- Integer weights times int8 inputs ---- */
    void (*round_row)(const tk_rounded *to, int token, const float *x, int cols, int block);
    void (*dot)(const tk_panels *w, const tk_rounded *x, const tk_tile *tile);
    /* `dot` on the two formats that are halves of TK_I4. A code counts as itself minus its format's mean. */
    void (*dot_halves)(const tk_panels *w, const tk_rounded *x, const tk_tile *tile);
    /* Fills a panel's `words` lines from rows whose words lie together, and fetches the `next` rows. */
    void (*gather_panel)(void *lines, const char *const rows[PANEL], const char *const next[PANEL], int words);
    /* Ternary products by lookup, faster than `dot` from `table_from` tokens on (0: never).
     * `interleave` lays out up to TABLE_TOKENS tokens in tk_interleaved_bytes for `table`. */
    int table_from;
    void (*interleave)(void *to, const tk_rounded *x, int first_token, int end_token);
    void (*table)(const tk_panels *w, const tk_rounded *x, const void *interleaved, const tk_tile *tile, void *scratch);
    /* Ternary products by lookup in registers; NULL where that is no faster than `dot`. */
    void (*permute)(const tk_panels *w, const tk_rounded *x, const tk_tile *tile, void *scratch);

    /* ---- Ternary weights in the other orders ---- */
    /* By order: fills panels first..end of w's lines, or those groups of 16 columns, from a copy in panels, or `back`.
     * NULL for TK_BASE3 where that is no faster. `dot` takes that order too. */
    void (*reorder[TK_BY_COLUMN + 1])(const tk_panels *w, const char *from, int first, int end, int back);
    /* The next three need one scale for each row. The first sets the listed rows' sums of codes times inputs, in
     * `sums` that begin at `first_row`. `planes` has one token's inputs as tk_lay_out_planes leaves them. */
    void (*sum_rows)(int32_t *sums, int first_row, const tk_panels *w, const int8_t *planes, const int *rows,
                     int count);
    void (*sum_columns)(const tk_columns *job);
    /* Adds up one token's sums (parts, rows), from the tile's first row on, and makes of them the bits of `dot`. */
    void (*scale_sums)(const tk_panels *w, const tk_rounded *x, const int32_t *sums, int parts, const tk_tile *tile);

    /* ---- Products on float inputs ---- */
    void (*dense)(const tk_matrix *w, const float *x, const tk_tile *tile);
    void (*strip)(const tk_strip *job);
    /* `strip` on 16-bit integers; NULL where that is no faster. The other two round its operands in place, to
     * depth / 2 pairs and then their scales: one row, or a (depth, SLIVER or 16) block. 32 divides `depth`. */
    void (*pair_strip)(const tk_strip *job);
    void (*pair_row)(float *x, int depth);
    void (*pair_columns)(float *x, int depth, int width);
    /* to (end - first, 16): inputs first..end of one panel, scaled. Bounds are multiples of 16. */
    void (*unpack)(float *to, const tk_panels *w, int panel, int first, int end);
    /* to ((end - first) * 16, 16): 16 inputs from `col` on, of panels first..end. */
    void (*unpack_rows)(float *to, const tk_panels *w, int col, int first, int end);
    /* to (ceil(cols / 16), depth, 16), from `depth` rows of floats that are `stride` bytes apart. */
    void (*cut_strips)(float *to, const void *from, int format, size_t stride, int depth, int cols);

    /* ---- One row of n floats; `ternkit._program.ops` says what each computes ---- */
    void (*round_values)(float *y, const float *x, int n, int format, int block);
    void (*add)(float *y, const float *a, const float *b, int n);
    void (*norm)(float *y, const float *x, const float *gain, const float *shift, int n, float epsilon, int centre);
    void (*activate)(float *y, const float *x, const float *up, int n, int function);
    void (*rope)(float *y, const float *x, const float *cos_sin, int n, int head_dim, int rotated, int backwards);
    void (*sigmoid)(float *y, const float *x, int n);
    void (*hadamard)(float *y, const float *x, const float *signs, int n, int block, int inverse);
    /* Turns the last `seen` of n scores into exp(score * scale + slope * (i - n + 1) - max), and the others into zero.
     * Returns their sum. Scores are first multiplied by `before` and weights afterwards by `after`, if not NULL. */
    float (*softmax)(float *scores, int n, int seen, float scale, float slope, const float *before, const float *after);
    uint32_t (*stream)(const void *data, size_t bytes); /* only reads, to measure bandwidth */

    /* ---- The delta rule. `state` is one head's: strips of (key_dim, DELTA_STRIP), of which the last may be narrower
     * ---- */
    void (*delta)(float *state, const tk_delta *job);

    /* ---- Training ---- */
    void (*rank_one)(const tk_rank_one *job);
    void (*norm_gradient)(float *dx, const float *x, const float *dy, const float *gain, int n, float epsilon,
                          int centre);
    void (*activate_gradient)(float *dx, const float *x, const float *dy, const float *up, int n, int function);
    /* From softmax's weights, their sum and their gradient: the weights normalised, and the scores' gradient. */
    void (*softmax_gradient)(float *weights, float *gradient, int n, float sum, float scale);
    float (*log_sum_exp)(const float *x, int n);
    void (*scaled_exp)(float *y, const float *x, int n, float shift, float scale); /* y = exp(x - shift) scale */
    void (*add_product)(float *y, const float *a, const float *b, int n);          /* y += a b; NULL stands for ones */
    float (*magnitude)(const float *x, int n, int squared); /* the sum of |x|, or of its square */
    /* Rounds latents to a panel's codes, a byte each. */
    void (*encode)(uint8_t *codes, const float *latents, int n, float scale, int format);
    void (*update)(const tk_update *u, size_t first, int n); /* from TK_ADAMWQUANT to TK_HC8, one whole row */
    /* Moves the codes in a panel's `words`. a is (cols, rank), b (rank, 16), and gains (groups, 16) factor / scale.
     * The codes of a split format have a byte each here. */
    void (*merge)(const tk_op *op, int first_row, const double *a, const double *b, const float *gains,
                  uint32_t *words);
} tk_tier;

static inline size_t tk_interleaved_bytes(const tk_rounded *x) {
    return TABLE_TOKENS * ((size_t)x->depth + x->segments * sizeof(float));
}

static inline size_t tk_panel_bytes(const tk_panels *w) {
    return round_up(w->depth, is_split(w->format) ? TK_BUNDLE : 1) * format_bits(w->format) * PANEL / 8;
}

static inline size_t tk_base3_panel_bytes(const tk_panels *w) {
    return tk_panel_bytes(w) - (size_t)(w->depth / BASE3_STEP) * BASE3_BLOCK / 16 * LINE;
}

/* Where a panel begins, in any order but TK_BY_COLUMN. */
static inline const char *tk_panel_lines(const tk_panels *w, int panel) {
    return (const char *)w->lines + panel * (w->order == TK_BASE3 ? tk_base3_panel_bytes(w) : tk_panel_bytes(w));
}

/* The 16 scales of one panel at input k. */
static inline char *tk_panel_scales(const tk_panels *w, int panel, int k) {
    size_t index = (size_t)panel * ceil_div(w->depth, w->group) + k / w->group;
    return (char *)w->scales + index * PANEL * format_bits(w->scale_format) / 8;
}

#endif
