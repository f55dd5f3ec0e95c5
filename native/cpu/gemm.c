/* The blocked f32 product behind packed weights on float inputs, and behind the backward pass.
 * Each element is summed in the order of its depth, however the work is shared out. */
#include "engine.h"

enum {
    SLIVERS = 32, /* most in a block of a, which stays in L2 */
    GROUP = 8,    /* strips of b that are fetched together */
};

typedef struct {
    tk_engine *engine;
    const tk_product *p;
    int slivers, strips, blocks, parts;
} job;

/* Each sliver takes SLIVER * SLIVER_STRIDE floats, and keeps a's own orientation. */
static void pack_a(float *to, const tk_product *p, int first, int end, int k, int depth) {
    if (!p->a_transposed) {
        for (int row = first; row < end; row++) memcpy(to + (row - first) * SLIVER_STRIDE, p->a + (size_t)row * p->depth + k, depth * sizeof(float));
        return;
    }
    for (int i = 0; i < depth; i++) {
        const float *from = p->a + (size_t)(k + i) * p->rows;
        int row = first;
        for (; row + SLIVER <= end; row += SLIVER) memcpy(to + (row - first) * SLIVER_STRIDE + i * SLIVER, from + row, SLIVER * sizeof(float));
        memcpy(to + (row - first) * SLIVER_STRIDE + i * SLIVER, from + row, (end - row) * sizeof(float));
    }
}

/* to: (strips, depth, 16) for columns first..end. Panels come a strip at a time. */
static void pack_b(const tk_tier *tier, float *to, const tk_product *p, int first, int end, int k, int depth) {
    const int padded = k + (int)round_up(depth, PANEL), size = format_bits(p->b_format) / 8;
    if (p->panels && p->b_transposed) tier->unpack(to, p->panels, first / PANEL, k, padded);
    else if (p->panels) tier->unpack_rows(to, p->panels, first, k / PANEL, padded / PANEL);
    else if (!p->b_transposed) tier->cut_strips(to, (const char *)p->b + ((size_t)k * p->cols + first) * size, p->b_format, (size_t)p->cols * size, depth, end - first);
    else {
        for (int col = 0; col < (int)round_up(end - first, PANEL); col++) {
            for (int i = 0; i < depth; i++)
                to[(col / PANEL * depth + i) * PANEL + col % PANEL] = first + col < end ? float_at(p->b, (size_t)(first + col) * p->depth + k + i, p->b_format) : 0;
        }
    }
}

static int in_pairs(const tk_tier *tier, const tk_product *p, int depth) { return p->coarse && tier->pair_strip && depth % 32 == 0; }

static void pair_a(const tk_tier *tier, float *a, const tk_product *p, int rows, int depth) {
    for (int row = 0; row < rows; row += p->a_transposed ? SLIVER : 1) {
        if (p->a_transposed) tier->pair_columns(a + row * SLIVER_STRIDE, depth, SLIVER);
        else tier->pair_row(a + row * SLIVER_STRIDE, depth);
    }
}

/* A block of a times one strip of b. */
static void multiply(const tk_tier *tier, const tk_product *p, const float *a, const float *b, int first, int end, int col, int k, int depth) {
    const int count = min_int(PANEL, p->cols - col), adds = p->accumulate || k > 0;
    for (int row = first; row < end; row += SLIVER, a += SLIVER * SLIVER_STRIDE) {
        const int rows = min_int(SLIVER, end - row);
        float *c = p->c + (size_t)row * p->cols + col, narrow[SLIVER][PANEL];
        tk_strip strip = {c, a, b, p->cols, p->a_transposed ? 1 : SLIVER_STRIDE, p->a_transposed ? SLIVER : 1, rows, depth, TK_F32, adds};
        for (int r = rows; r < min_int(2 * SLIVER, end - row); r++) __builtin_prefetch(c + (size_t)r * p->cols, 1, 2);
        if (count < PANEL) {
            memset(narrow, 0, sizeof narrow);
            for (int r = 0; r < rows && adds; r++) memcpy(narrow[r], c + (size_t)r * p->cols, count * sizeof(float));
            strip.c = narrow[0];
            strip.c_stride = PANEL;
        }
        (in_pairs(tier, p, depth) ? tier->pair_strip : tier->strip)(&strip);
        for (int r = 0; r < rows; r++, c += p->cols) {
            if (count < PANEL) memcpy(c, narrow[r], count * sizeof(float));
            if (p->bias && k + depth == p->depth) tier->add(c, c, p->bias + col, count);
        }
    }
}

static void gemm_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_product *p = j->p;
    const tk_tier *tier = j->engine->tier;
    const int block = task / j->parts, part = task % j->parts, group = p->panels ? PANEL : GROUP * PANEL;
    const int first = SLIVER * tk_share(j->slivers, block, j->blocks), end = min_int(SLIVER * tk_share(j->slivers, block + 1, j->blocks), p->rows);
    const int end_col = min_int(PANEL * tk_share(j->strips, part + 1, j->parts), p->cols);
    float *b = tk_scratch(j->engine, thread), *a = b + GROUP * GEMM_DEPTH * PANEL;
    for (int k = 0; k < p->depth; k += GEMM_DEPTH) {
        const int depth = min_int(GEMM_DEPTH, p->depth - k);
        pack_a(a, p, first, end, k, depth);
        if (in_pairs(tier, p, depth)) pair_a(tier, a, p, end - first, depth);
        for (int start = PANEL * tk_share(j->strips, part, j->parts); start < end_col; start += group) {
            const int stop = min_int(start + group, end_col);
            pack_b(tier, b, p, start, stop, k, depth);
            for (int col = start; col < stop; col += PANEL) {
                float *strip = b + (col - start) * depth;
                if (in_pairs(tier, p, depth)) tier->pair_columns(strip, depth, PANEL);
                multiply(tier, p, a, strip, first, end, col, k, depth);
            }
        }
    }
}

void tk_gemm(tk_engine *engine, const tk_product *p) {
    job j = {engine, p, ceil_div(p->rows, SLIVER), ceil_div(p->cols, PANEL), 0, 0};
    j.blocks = ceil_div(j.slivers, SLIVERS);
    if (j.slivers >= SLIVERS / 4 * engine->threads) j.blocks = (int)round_up(j.blocks, engine->threads);
    /* Every part of the columns packs its block again, so there are only as many as the threads need. */
    int worthwhile = tk_task_count(engine, j.strips, (size_t)p->depth * (3 + p->rows));
    j.parts = min_int(worthwhile, max_int(ceil_div(engine->threads, j.blocks), min_int(j.strips / 32, 4 * engine->threads / j.blocks)));
    if (tk_reserve(engine, 0, (GROUP * GEMM_DEPTH * PANEL + SLIVERS * SLIVER * SLIVER_STRIDE) * sizeof(float)))
        tk_parallel(engine, j.blocks * j.parts, gemm_task, &j);
}

void tk_matmul_gemm(const tk_call *call) {
    const tk_op *op = call->op;
    tk_product p = {.rows = call->rows, .cols = op->width, .depth = op->in_width, .c = tk_buffer(call, op->out), .a = tk_buffer(call, op->in[0])};
    if (op->kind == TK_MATMUL_GRADIENT) {
        p = (tk_product){op->in_width, op->other_width, call->rows, op->state, p.a, .b = tk_buffer(call, op->in[1]), .a_transposed = 1, .accumulate = 1};
    } else if (op->matrix) {
        p.b = op->matrix->data;
        p.b_format = op->matrix->format;
    } else {
        p.panels = op->targets[0].panels;
        p.bias = op->targets[0].bias;
        p.b_transposed = op->kind == TK_MATMUL_FLOAT;
    }
    p.coarse = op->kind != TK_MATMUL_FLOAT && op->mode;
    tk_gemm(call->engine, &p);
}
