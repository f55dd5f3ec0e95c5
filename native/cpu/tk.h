/* The library's whole interface. cffi parses this file with its # lines removed.
 *
 * The caller owns every buffer and has checked every size and index. */
#ifndef TK_H
#define TK_H
#include <stddef.h>
#include <stdint.h>

/* The formats of values. No file has the last two, which are the upper and the lower two bits of TK_I4's codes. */
enum { TK_F32, TK_F16, TK_BF16, TK_I8, TK_I6, TK_I5, TK_I4, TK_TRITS, TK_UPPER_BITS, TK_LOWER_BITS };

/* A matrix as a model file stores it: row-major floats, bytes, bundles, nibbles or base-3 trits. */
typedef struct {
    int32_t format, rows, cols;
    int64_t row_bytes;
    const void *data;
    /* With fd >= 0, single rows are read from the file at `offset`: touching them through
     * the mapping would make their neighbours resident too. */
    int32_t fd;
    int64_t offset;
    void *scales; /* (rows or 1, groups) floats of scale_format; NULL for plain floats */
    int32_t scale_format, scale_rows, group, divide;
    int32_t code_format; /* floats with scales are latents, which round to codes of this format */
} tk_matrix;

/* An integer matrix in the layout of the kernels: panels of 16 rows, each a run of 64-byte
 * lines that hold one 32-bit word per row. Byte j of a word holds input j of each of its
 * quads (4 inputs), quad q in bits q*b and up:
 *
 *     TK_TRITS  b = 2, 16 inputs a line, code t + 1
 *     TK_I4     b = 4,  8 inputs a line, code w + 8
 *     TK_I8     b = 8,  4 inputs a line, two's complement
 *
 * So a shift and a mask give the operand of a 4-way byte dot product with one row in each
 * lane, and no sum ever crosses lanes.
 *
 * TK_I5 and TK_I6 are split formats, with the codes w + 16 and w + 32. A bundle of 32 inputs takes 4 lines with their
 * low nibbles (b = 4), and then 1 or 2 lines with their upper bits (b = 1 or 2). A panel has whole bundles. A file
 * stores a row as the same words.
 *
 * orders.c may keep a ternary matrix in another order, of which a token reads less:
 *
 *     TK_BASE3      as panels, but each 640 inputs take 32 lines and not 40. Byte j of a word of line l holds inputs
 *                   4l + j of the five blocks of 128, as a base-3 fraction of 256. Inputs left over stay as they are
 *     TK_BY_ROW     each row's words lie together
 *     TK_BY_COLUMN  each column's codes do: a line has 16 panels, and row 4i + j of panel 4k + q is in byte
 *                   16i + 4k + j, from bit 2q up */
enum { TK_BY_PANEL, TK_BASE3, TK_BY_ROW, TK_BY_COLUMN };
enum { TK_BUNDLE = 32 };
typedef struct {
    int32_t format, rows, cols;
    int32_t depth; /* cols, rounded up to 16 */
    int32_t group; /* inputs per scale: a multiple of 16, or depth */
    int32_t scale_format;
    void *lines;  /* (panels, depth * b / 32, 64) bytes, 64-byte aligned */
    void *scales; /* (panels, groups, 16) */
    int32_t order;
    int32_t streak, patience; /* tokens in a row that suited another order, and how many may before it changes */
} tk_panels;

/* An i4 matrix, cut in two so that a product can read half of most rows. */
typedef struct {
    tk_panels upper; /* TK_UPPER_BITS */
    void *lower;     /* TK_LOWER_BITS, in the order TK_BY_ROW. Its scales are the upper half's */
} tk_halves;

/* Keys are (layers, slots, kv_heads, capacity / 16, head_dim, 16) and values are
 * (layers, slots, kv_heads, ceil(head_dim / 16), capacity, 16). Position p is at p modulo the capacity. */
typedef struct {
    int32_t format, slots, capacity; /* capacity is a multiple of 16 */
    void *keys, *values;
    float *key_scales, *value_scales; /* (layers, slots, kv_heads, capacity); TK_I8 only */
} tk_kv;

typedef struct {
    tk_kv whole, rings; /* of the layers that keep all positions, and of those with a window */
    float *recurrent;   /* (slots, recurrent_size) */
    int64_t recurrent_size;
} tk_cache;

/* A kernel that slides over (height, width, channels) images, to `down` by `across` positions. */
typedef struct {
    int32_t height, width, channels;
    int32_t kernel[2], stride[2], padding[2]; /* down, then across; padding < kernel */
    int32_t down, across;
    int32_t serial_below; /* values of patches, under which im2col and col2im stay on one thread */
} tk_window;

/* The kinds of op. Those before TK_ATTEND treat each row alone. */
// clang-format off
enum {
    TK_GATHER, TK_SINUSOIDS, TK_SELECT, TK_UNSELECT, TK_SLICE, TK_PAD, TK_ADD, TK_SCALE, TK_ROUND, TK_NORM,
    TK_NORM_GRADIENT, TK_HEAD_NORM, TK_HEAD_NORM_GRADIENT, TK_RUNNING_NORM, TK_ACTIVATE,
    TK_ACTIVATE_GRADIENT, TK_ELEMENTWISE, TK_ELEMENTWISE_GRADIENT, TK_ROPE,
    TK_CROSS_ENTROPY, TK_CROSS_ENTROPY_GRADIENT, TK_ROUND_TO_WIDTH, TK_MULTIPLY, TK_CLIP, TK_CLIP_GRADIENT,
    TK_HADAMARD, TK_ROUTE, TK_ROUTE_GRADIENT, TK_WEIGHTED_SUM, TK_WEIGHTED_SUM_GRADIENT,
    TK_ATTEND, TK_ATTEND_GRADIENT, TK_CAUSAL_CONV, TK_CAUSAL_CONV_TRANSPOSED, TK_CAUSAL_CONV_GRADIENT,
    TK_DELTA_RULE, TK_DELTA_RULE_GRADIENT, TK_EXPERTS, TK_EXPERTS_TRANSPOSED, TK_EXPERTS_GRADIENT,
    TK_MATMUL_DENSE, TK_MATMUL_INT8, TK_MATMUL_FLOAT, TK_MATMUL_SCREENED,
    TK_CONV, TK_CONV_TRANSPOSED, TK_CONV_GRADIENT, TK_POOL, TK_POOL_GRADIENT,
    TK_MATMUL_TRANSPOSED, TK_MATMUL_GRADIENT, TK_RESCORE, TK_SUM_ROWS, TK_GATHER_GRADIENT,
    TK_SCALE_GRADIENT, TK_SUM_SQUARES, TK_UPDATE, TK_REQUANTIZE, TK_MERGE
};
// clang-format on

/* Optimisers. Up to TK_ADAM, decay is added to the gradient. Under TK_GIVEN_STEP, the gradient is the step. */
enum { TK_SGD, TK_SGD_MOMENTUM, TK_ADAM, TK_ADAMW, TK_MUON, TK_ADAMWQUANT, TK_ADAMW8BIT, TK_HC8, TK_GIVEN_STEP };
/* The functions of ACTIVATE, and those of ELEMENTWISE. */
enum { TK_GELU, TK_SILU, TK_RELU2, TK_TANH_GELU };
enum { TK_RELU, TK_ELU, TK_TANH, TK_SIGMOID, TK_GELU_ERF };

/* A weight that holds `count` matrices of (rows, cols), one below another. */
typedef struct {
    int32_t count, rows, cols;
    int32_t shared_input; /* a token has one input for all its choices, and not one for each */
} tk_experts;

/* One weight of a product, and where its result goes. Products that share their input are one op. */
enum { TK_MOST_TARGETS = 4 };
typedef struct {
    tk_panels *panels;
    const float *bias;
    int32_t out;
    /* The order for the steps that it suits. TK_BY_ROW is for the second of two targets, whose results count only where
     * the first's are positive. TK_BY_COLUMN is for a sole target, most of whose inputs are zero. */
    int32_t best_order;
} tk_target;

/* What the host sets before each step. Only a StochasticUpdate has the last two. */
typedef struct {
    float rate, clip, unbias[2]; /* factors on the rate, the gradient, and the two moments */
    float gain;                  /* of TK_HC8's filter, in Q15 */
    float step;
} tk_schedule;

/* One optimiser step on one (rows, cols) weight. It leaves the gradient zero. */
typedef struct {
    int32_t optimizer, rows, cols, moment_format;
    int32_t weight_format; /* TK_F32, or TK_BF16, which is rounded stochastically */
    void *weight;
    float *gradient;
    void *moments[4]; /* first and second; for TK_ADAMWQUANT, then their f32 scales by row; or one of blocks */
    const tk_schedule *schedule;
    uint32_t seed;
    float rate, decay, beta1, beta2, epsilon;
} tk_update;

/* `ternkit._program.ops` says what each kind computes. Buffers are indices into tk_step.buffers, or -1; each is
 * (rows, its width) floats. A kind uses at most one name of each union, and a gradient uses its op's. */
typedef struct {
    int32_t kind;
    int32_t selected; /* runs on the output rows, not on every token */
    int32_t out, width;
    int32_t in[4], in_width, other_width; /* the widths are those of in[0] and in[1] */
    int32_t out_fleeting, in_fleeting[2]; /* such a buffer has a row for each thread, and not for each token */
    union {
        int32_t by_position; /* GATHER */
        int32_t start;       /* SLICE, PAD: the first column */
        int32_t format;      /* ROUND; MATMUL_INT8: the weights' */
        int32_t centred;     /* NORM: subtract the mean */
        int32_t function;    /* ACTIVATE, ELEMENTWISE */
        int32_t backwards;   /* ROPE, HADAMARD */
        int32_t layer;       /* ATTEND */
        int32_t state;       /* CAUSAL_CONV, DELTA_RULE: its first float in a slot's recurrent state */
        int32_t renormalize; /* ROUTE */
        int32_t keep;        /* RESCORE, MATMUL_SCREENED */
        int32_t coarse;      /* MATMUL_TRANSPOSED, MATMUL_GRADIENT, and those of EXPERTS */
        int32_t largest;     /* POOL */
        uint32_t seed;       /* MERGE */
    };
    union {
        float epsilon;   /* the norms */
        float factor;    /* SCALE, MERGE; SINUSOIDS: the amplitude; ATTEND: on the scores */
        float alpha;     /* ELEMENTWISE */
        float bounds[2]; /* CLIP */
    };
    union {
        int32_t most_keys; /* ATTEND: its window, or 0 */
        int32_t taps;      /* CAUSAL_CONV */
        int32_t rank;      /* MERGE */
        int32_t stride;    /* MATMUL_SCREENED */
        int32_t value_dim; /* DELTA_RULE, whose value heads are `heads`, and key heads `kv_heads` of `head_dim` */
    };
    union {
        const float *gain;        /* the norms */
        const float *frequencies; /* SINUSOIDS, which is the op Waves */
        const float *slopes;      /* ATTEND: ALiBi's, or NULL */
        const float *bias;        /* MATMUL_DENSE, CONV; or NULL */
        const float *bits;        /* ROUND_TO_WIDTH: one number */
        const float *signs;       /* HADAMARD */
        const float *weight;      /* CAUSAL_CONV */
        const float *log_rate;    /* DELTA_RULE */
        const float *a;           /* MERGE */
    };
    union {
        const float *shift;   /* NORM, RUNNING_NORM */
        const float *cosines; /* SINUSOIDS: 1 for a cosine, 0 for a sine */
        const float *b;       /* MERGE */
    };
    const float *mean, *variance; /* RUNNING_NORM */
    const tk_matrix *matrix;
    const tk_halves *halves;
    const tk_window *window;
    tk_experts experts;
    union {
        float *gradient; /* the op adds to it, or scales it */
        float *scalar;   /* SUM_SQUARES, REQUANTIZE, MERGE: the result */
    };
    const tk_update *update;
    int32_t heads, kv_heads, head_dim;
    /* MATMUL_INT8, EXPERTS, ROUND: inputs share a scale per `block`. Within a `segment`, neither that scale nor
     * a weight's changes; a segment is the whole depth or divides 256. HADAMARD has a `block` too. */
    int32_t block, segment; /* MATMUL_DENSE, MATMUL_TRANSPOSED: see tk_slab_rows */
    int32_t target_count;
    tk_target targets[TK_MOST_TARGETS];
} tk_op;

/* What an op has cost. Row ops that run together are charged to the last of them, or to the product that runs them. */
typedef struct {
    int64_t nanoseconds;
    int64_t shared_nanoseconds; /* the part in which all threads had tasks to take */
    int64_t barriers;           /* times that the threads waited for each other */
} tk_cost;

typedef struct {
    int32_t tokens, outputs;
    int32_t chunk;                          /* if not 0, each run of selected ops takes this many outputs at a time */
    const int32_t *ids, *slots, *positions; /* (tokens) */
    const int32_t *rows;                    /* (outputs) */
    float **buffers;
    const tk_cache *cache;
    tk_cost *costs; /* one for each op, to add to; or NULL */
} tk_step;

enum { TK_OK, TK_NO_MEMORY, TK_READ_FAILED };

/* Tiers are numbered from slowest to fastest. The name is NULL past the last one. */
const char *tk_tier_name(int tier);
int tk_tier_runs(int tier);

/* An engine is a tier, a thread pool and scratch memory. It serves one call at a time. */
typedef struct tk_engine tk_engine;
tk_engine *tk_open(int tier, int threads); /* NULL if the system refuses memory or a thread */
void tk_close(tk_engine *engine);

/* Fills the lines and scales of `to`. */
void tk_pack(tk_engine *engine, const tk_matrix *from, const tk_panels *to);
/* Likewise for TK_I4. Returns TK_OK or TK_NO_MEMORY. */
int tk_pack_halves(tk_engine *engine, const tk_matrix *from, const tk_halves *to);
/* Runs a program's step. Returns TK_OK, or why it stopped. */
int tk_run(tk_engine *engine, const tk_op *ops, int count, const tk_step *step);

/* `bits` bits of a word, from bit `offset` up. Its value is that integer, signed or not, minus `zero`. */
typedef struct {
    int32_t offset, bits, is_signed;
    int64_t zero;
} tk_bitfield;

/* Decodes little-endian words of 1 to 8 bytes to (words, count) values. */
void tk_decode_bitfields(const tk_bitfield *fields, int count, const void *bytes, int word_bytes, size_t words,
                         int64_t *values);

/* Reads `bytes` (a multiple of 256) on all threads, to measure memory bandwidth. */
void tk_stream(tk_engine *engine, const void *data, size_t bytes);

#endif
