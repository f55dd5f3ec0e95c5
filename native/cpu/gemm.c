/* The blocked f32 product behind packed weights on float inputs, and behind the backward pass.
 * Each element is summed in the order of its depth, however the work is shared out. */
#include "engine.h"

enum {
    SLIVERS = 32, /* most slivers in a block of a, which stays in L2 */
    GROUP = 8,    /* strips of b that are fetched together */
};

typedef struct {
    tk_engine *engine;
    const tk_product *p;
    int slivers, blocks; /* c's rows, by 12, and the blocks that they are cut into */
    int strips, parts;   /* c's columns, by 16, and the parts that they are cut into */
} job;

/* A task's copies of its operands, for up to GEMM_DEPTH of the depth. */
typedef struct {
    float *a, *b;
} workspace;

static size_t lay_out(workspace *w, char *memory) {
    tk_arena arena = {.start = memory};
    w->b = tk_take_floats(&arena, GROUP * GEMM_DEPTH * PANEL);
    w->a = tk_take_floats(&arena, SLIVERS * SLIVER * SLIVER_STRIDE);
    return arena.used;
}

/* Copies rows first..end of a from depth k on: SLIVER * SLIVER_STRIDE floats a sliver, in a's own orientation. */
static void pack_a(float *to, const tk_product *p, int first, int end, int k, int depth) {
    const int rows = end - first;
    if (!p->a_transposed) {
        const size_t stride = max_int(p->a_stride, p->depth);
        for (int r = 0; r < rows; r++) copy_floats(to + r * SLIVER_STRIDE, p->a + (first + r) * stride + k, depth);
        return;
    }
    for (int i = 0; i < depth; i++, to += SLIVER) {
        const float *from = p->a + (size_t)(k + i) * p->rows + first;
        int r = 0;
        for (; r + SLIVER <= rows; r += SLIVER) copy_floats(to + r * SLIVER_STRIDE, from + r, SLIVER);
        copy_floats(to + r * SLIVER_STRIDE, from + r, rows - r);
    }
}

/* to: (strips, depth, 16) for columns first..end. */
static void pack_b(const tk_tier *tier, float *to, const tk_product *p, int first, int end, int k, int depth) {
    const int padded = k + (int)round_up(depth, PANEL), cols = end - first;
    if (p->panels) { /* a strip's padding spills into the next, which is written after it */
        for (int col = first; col < end; col += PANEL, to += depth * PANEL) {
            if (p->b_transposed) tier->unpack(to, p->panels, col / PANEL, k, padded);
            else tier->unpack_rows(to, p->panels, col, k / PANEL, padded / PANEL);
        }
    } else if (!p->b_transposed) {
        const size_t size = format_bytes(p->b_format), stride = p->cols * size;
        tier->cut_strips(to, (const char *)p->b + k * stride + first * size, p->b_format, stride, depth, cols);
    } else {
        for (int col = 0; col < (int)round_up(cols, PANEL); col++) {
            float *column = to + col / PANEL * depth * PANEL + col % PANEL;
            const size_t from = (size_t)(first + col) * p->depth + k;
            for (int i = 0; i < depth; i++) column[i * PANEL] = col < cols ? float_at(p->b, from + i, p->b_format) : 0;
        }
    }
}

/* Whether this pass multiplies 16-bit integers. */
static int in_pairs(const tk_tier *tier, const tk_product *p, int depth) {
    return p->coarse && tier->pair_strip && depth % 32 == 0;
}

static void pair_a(const tk_tier *tier, float *a, const tk_product *p, int rows, int depth) {
    for (int row = 0; row < rows; row += p->a_transposed ? SLIVER : 1) {
        if (p->a_transposed) tier->pair_columns(a + row * SLIVER_STRIDE, depth, SLIVER);
        else tier->pair_row(a + row * SLIVER_STRIDE, depth);
    }
}

/* Rows first..end of a, times the `count` columns of b from `col` on: as many strips as go abreast. */
static void multiply(const tk_tier *tier, const tk_product *p, const float *a, const float *b, int first, int end,
                     int col, int count, int k, int depth) {
    const int ragged = count % PANEL;
    const size_t stride = p->cols;
    float narrow[SLIVER][MOST_ABREAST * PANEL]; /* stands in for c where that ends within a strip */
    tk_strip strip = {.b = b, .depth = depth, .accumulate = p->accumulate || k > 0};
    strip.strips = ceil_div(count, PANEL), strip.c_apart = PANEL, strip.b_apart = depth * PANEL;
    for (int row = first; row < end; row += SLIVER, a += SLIVER * SLIVER_STRIDE) {
        const int rows = min_int(SLIVER, end - row);
        float *c = p->c + row * stride + col;
        strip.c = (tk_rows){c, stride};
        strip.a = p->a_transposed ? (tk_view){a, 1, SLIVER} : (tk_view){a, SLIVER_STRIDE, 1};
        strip.rows = rows;
        for (int r = rows; r < min_int(2 * SLIVER, end - row); r++)
            for (int i = 0; i < count; i += PANEL) __builtin_prefetch(c + r * stride + i, 1, 2);
        if (ragged) {
            memset(narrow, 0, sizeof narrow);
            for (int r = 0; r < rows && strip.accumulate; r++) copy_floats(narrow[r], c + r * stride, count);
            strip.c = (tk_rows){narrow[0], MOST_ABREAST * PANEL};
        }
        (in_pairs(tier, p, depth) ? tier->pair_strip : tier->strip)(&strip);
        for (int r = 0; r < rows; r++, c += stride) {
            if (ragged) copy_floats(c, narrow[r], count);
            if (p->bias && k + depth == p->depth) tier->add(c, c, p->bias + col, count);
        }
    }
}

/* Rows first..end and columns first_col..end_col of c. */
static void gemm_block(const tk_tier *tier, const tk_product *p, int first, int end, int first_col, int end_col,
                       char *memory) {
    const int across = tier->abreast * PANEL, group = p->panels ? across : GROUP * PANEL;
    workspace w;
    lay_out(&w, memory);
    for (int k = 0; k < p->depth; k += GEMM_DEPTH) {
        const int depth = min_int(GEMM_DEPTH, p->depth - k);
        pack_a(w.a, p, first, end, k, depth);
        if (in_pairs(tier, p, depth)) pair_a(tier, w.a, p, end - first, depth);
        for (int start = first_col; start < end_col; start += group) {
            const int stop = min_int(start + group, end_col);
            pack_b(tier, w.b, p, start, stop, k, depth);
            for (int col = start; col < stop; col += across) {
                const int count = min_int(across, stop - col);
                float *b = w.b + (col - start) * depth;
                for (int i = 0; i < count && in_pairs(tier, p, depth); i += PANEL)
                    tier->pair_columns(b + i * depth, depth, PANEL);
                multiply(tier, p, w.a, b, first, end, col, count, k, depth);
            }
        }
    }
}

size_t tk_gemm_bytes(void) { return lay_out(&(workspace){0}, NULL); }

void tk_gemm_alone(const tk_tier *tier, const tk_product *p, char *memory) {
    for (int first = 0; first < p->rows; first += SLIVERS * SLIVER)
        gemm_block(tier, p, first, min_int(first + SLIVERS * SLIVER, p->rows), 0, p->cols, memory);
}

/* One block of rows and one part of the columns. */
static void gemm_task(const void *context, int task, int thread) {
    const job *j = context;
    const int block = task / j->parts, part = task % j->parts;
    const int first = SLIVER * tk_share(j->slivers, block, j->blocks);
    const int end = min_int(SLIVER * tk_share(j->slivers, block + 1, j->blocks), j->p->rows);
    const int first_col = PANEL * tk_share(j->strips, part, j->parts);
    const int end_col = min_int(PANEL * tk_share(j->strips, part + 1, j->parts), j->p->cols);
    gemm_block(j->engine->tier, j->p, first, end, first_col, end_col, tk_scratch(j->engine, thread, tk_gemm_bytes()));
}

void tk_gemm(tk_engine *engine, const tk_product *p) {
    const int threads = engine->threads;
    job j = {engine, p, .slivers = ceil_div(p->rows, SLIVER), .strips = ceil_div(p->cols, PANEL)};
    j.blocks = ceil_div(j.slivers, SLIVERS);
    if (j.slivers >= SLIVERS / 4 * threads) j.blocks = (int)round_up(j.blocks, threads);
    /* Each part of the columns packs its block again, so parts are as few as the threads allow. */
    const int needed = ceil_div(threads, j.blocks), for_balance = min_int(j.strips / 32, 4 * threads / j.blocks);
    const int worthwhile = tk_task_count(engine, j.strips, (size_t)p->depth * (3 + p->rows));
    j.parts = min_int(worthwhile, max_int(needed, for_balance));
    if (tk_reserve_scratch(engine, tk_gemm_bytes())) tk_parallel(engine, j.blocks * j.parts, gemm_task, &j);
}

void tk_gemm_by_weight(tk_engine *engine, const tk_op *op, tk_product p) {
    if (op->matrix) p.b = op->matrix->data, p.b_format = op->matrix->format;
    else p.panels = op->targets[0].panels;
    tk_gemm(engine, &p);
}

/* y = x W^T + bias */
void tk_matmul_float(const tk_call *call) {
    const tk_op *op = call->op;
    tk_product p = {call->rows, op->width, op->in_width, .c = tk_output(call), .a = tk_input(call, 0)};
    p.bias = op->targets[0].bias;
    p.b_transposed = 1;
    tk_gemm_by_weight(call->engine, op, p);
}

/* dx = dy W */
void tk_matmul_transposed(const tk_call *call) {
    const tk_op *op = call->op;
    tk_product p = {call->rows, op->width, op->in_width, .c = tk_output(call), .a = tk_input(call, 0)};
    p.coarse = op->coarse;
    if (!op->block) {
        tk_gemm_by_weight(call->engine, op, p);
        return;
    }
    /* A slab is whole passes of the depth, so the sums keep their order. */
    p.a_stride = op->in_width;
    p.b_format = op->matrix->format;
    for (int first = 0; first < op->in_width; first += p.depth, p.a += p.depth, p.accumulate = 1) {
        p.depth = min_int(tk_slab_rows(op), op->in_width - first);
        p.b = (const char *)op->matrix->data + first * op->matrix->row_bytes;
        tk_gemm(call->engine, &p);
        tk_release_slab(op, first, p.depth);
    }
}

/* dW += dy^T x */
void tk_matmul_gradient(const tk_call *call) {
    const tk_op *op = call->op;
    const float *dy = tk_input(call, 0), *x = tk_input(call, 1);
    tk_product p = {op->in_width, op->other_width, call->rows, .c = op->gradient, .a = dy, .b = x};
    p.a_transposed = p.accumulate = 1;
    p.coarse = op->coarse;
    tk_gemm(call->engine, &p);
}
