/* Products with the experts that each token has chosen, and their gradients.
 *
 * A choice is one of a token's experts. Choices are sorted by expert, so that each chosen expert is read once and no
 * other at all. A task takes a part of one expert: it gathers the inputs of its choices, multiplies, and scatters. */
#include "engine.h"

enum { BLOCK = 128 }; /* choices that are multiplied together */

typedef struct {
    const tk_call *call;
    int chosen;            /* choices of a token */
    int *order;            /* the choices, as token * chosen + rank, sorted by expert */
    int *starts;           /* each expert's first place in `order`, and the end of the last */
    int *used, used_count; /* the experts that have a choice */
    int parts;             /* tasks for each of those */
    tk_rounded x;          /* the inputs, if they are rounded */
    float *dx;             /* TK_EXPERTS_TRANSPOSED: the result for each choice */
    size_t scratch_bytes;
} job;

/* A task's operands, for up to BLOCK choices. */
typedef struct {
    tk_rounded rounded;
    float *x; /* (choices, cols) */
    float *y; /* (choices, the rows of a `part`) */
    char *gemm;
} workspace;

/* Some rows of an expert. Panels cannot be cut within, so a view of them may begin `skip` rows early. */
typedef struct {
    int first, count; /* within the expert */
    int skip, height; /* of the view */
    tk_matrix floats;
    tk_panels panels;
} part;

static int is_rounded(const tk_op *op) { return op->kind == TK_EXPERTS && op->block; }
static int input_of(const job *j, int choice) {
    return j->call->op->experts.shared_input ? choice / j->chosen : choice;
}

static size_t lay_out_shared(job *j, char *memory) {
    const tk_experts *e = &j->call->op->experts;
    const size_t choices = (size_t)j->call->rows * j->chosen;
    tk_arena arena = {.start = memory};
    j->order = tk_take(&arena, choices * sizeof(int));
    j->starts = tk_take(&arena, (e->count + 2) * sizeof(int));
    j->used = tk_take(&arena, e->count * sizeof(int));
    if (is_rounded(j->call->op)) tk_take_rounded(&arena, &j->x, e->shared_input ? (size_t)j->call->rows : choices);
    if (j->call->op->kind == TK_EXPERTS_TRANSPOSED && e->shared_input)
        j->dx = tk_take_floats(&arena, choices * e->cols);
    return arena.used;
}

static size_t lay_out_scratch(const job *j, workspace *w, char *memory) {
    const tk_experts *e = &j->call->op->experts;
    const size_t choices = min_int(BLOCK, j->call->rows * j->chosen);
    tk_arena arena = {.start = memory};
    w->y = tk_take_floats(&arena, choices * (e->rows + PANEL));
    if (is_rounded(j->call->op)) {
        w->rounded = j->x;
        tk_take_rounded(&arena, &w->rounded, choices);
    } else {
        w->x = tk_take_floats(&arena, choices * e->cols);
        w->gemm = tk_take(&arena, tk_gemm_bytes());
    }
    return arena.used;
}

/* Routes hold numbers as floats. One that is out of range, as after a NaN, counts as the first expert. */
static int expert_of(const job *j, int choice) {
    const float number = tk_input(j->call, 1)[(size_t)(choice / j->chosen) * 2 * j->chosen + choice % j->chosen];
    return number >= 0 && number < j->call->op->experts.count ? (int)number : 0;
}

/* A counting sort, which keeps each expert's choices in the order of their tokens. */
static void sort_choices(job *j) {
    const int experts = j->call->op->experts.count, choices = j->call->rows * j->chosen;
    memset(j->starts, 0, (experts + 2) * sizeof(int));
    for (int choice = 0; choice < choices; choice++) j->starts[expert_of(j, choice) + 2]++;
    for (int expert = 0; expert < experts; expert++) {
        if (j->starts[expert + 2]) j->used[j->used_count++] = expert;
        j->starts[expert + 2] += j->starts[expert + 1];
    }
    for (int choice = 0; choice < choices; choice++) j->order[j->starts[expert_of(j, choice) + 1]++] = choice;
}

static void round_inputs(const void *context, int first, int end, int thread) {
    const job *j = context;
    const tk_op *op = j->call->op;
    const int cols = op->experts.cols;
    for (int input = first; input < end; input++)
        j->call->engine->tier->round_row(&j->x, input, tk_input(j->call, 0) + (size_t)input * cols, cols, op->block);
}

/* Part `number` of `parts` of an expert's rows, in the weight of the op's target `target`. */
static part part_of(const tk_op *op, int target, int expert, int number, int parts) {
    const int rows = op->experts.rows, steps = ceil_div(rows, MOST_ABREAST * PANEL);
    part p = {.first = MOST_ABREAST * PANEL * tk_share(steps, number, parts)};
    p.count = min_int(MOST_ABREAST * PANEL * tk_share(steps, number + 1, parts), rows) - p.first;
    const int row = expert * rows + p.first;
    if (op->matrix) {
        p.floats = *op->matrix;
        p.floats.data = (const char *)p.floats.data + row * p.floats.row_bytes;
    } else if (op->target_count) {
        const tk_panels *whole = op->targets[target].panels;
        p.skip = row % PANEL;
        p.panels = *whole;
        p.panels.lines = (char *)whole->lines + row / PANEL * tk_panel_bytes(whole);
        p.panels.scales = tk_panel_scales(whole, row / PANEL, 0);
    }
    p.height = p.floats.rows = p.panels.rows = p.skip + p.count;
    return p;
}

/* Copies the inputs of some choices from x to the workspace. */
static void gather_inputs(const job *j, const workspace *w, const float *x, const int *choices, int count) {
    const size_t cols = j->call->op->experts.cols, depth = j->x.depth, segments = j->x.segments;
    for (int i = 0; i < count; i++) {
        const size_t input = input_of(j, choices[i]);
        if (is_rounded(j->call->op)) {
            memcpy(w->rounded.codes + i * depth, j->x.codes + input * depth, depth);
            memcpy(w->rounded.sums + i * segments, j->x.sums + input * segments, segments * sizeof(int32_t));
            copy_floats(w->rounded.scales + i * segments, j->x.scales + input * segments, segments);
        } else {
            copy_floats(w->x + i * cols, x + input * cols, cols);
        }
    }
}

/* Copies a part of the gradients of some choices' results to the workspace, with zeros for the rows that it skips. */
static void gather_gradients(const job *j, const workspace *w, const part *p, const int *choices, int count) {
    for (size_t i = 0; i < (size_t)count; i++) {
        const float *dy = tk_input(j->call, 0) + (size_t)choices[i] * j->call->op->experts.rows + p->first;
        copy_floats(zero_floats(w->y + i * p->height, p->skip) + p->skip, dy, p->count);
    }
}

/* y = x W^T, for each target */
static void multiply(const job *j, const workspace *w, int expert, int number, const int *choices, int count) {
    const tk_op *op = j->call->op;
    const tk_tier *tier = j->call->engine->tier;
    gather_inputs(j, w, tk_input(j->call, 0), choices, count);
    for (int target = 0; target < max_int(op->target_count, 1); target++) {
        const part p = part_of(op, target, expert, number, j->parts);
        const tk_tile tile = {.end_row = p.height, .end_token = count, .y = w->y};
        tk_product product = {count, p.height, op->experts.cols, .c = w->y, .a = w->x};
        product.panels = &p.panels, product.b_transposed = 1;
        if (op->matrix) tier->dense(&p.floats, w->x, &tile);
        else if (op->block) tier->dot(&p.panels, &w->rounded, &tile);
        else tk_gemm_alone(tier, &product, w->gemm);

        float *y = (target ? tk_buffer(j->call, op->targets[target].out) : tk_output(j->call)) + p.first;
        for (size_t i = 0; i < (size_t)count; i++)
            copy_floats(y + (size_t)choices[i] * op->experts.rows, w->y + i * p.height + p.skip, p.count);
    }
}

/* dx = dy W. All rows add to each result, so the tasks of an expert share out its choices instead. */
static void multiply_transposed(const job *j, const workspace *w, int expert, int number, const int *choices,
                                int count) {
    const tk_op *op = j->call->op;
    const size_t cols = op->experts.cols;
    const part p = part_of(op, 0, expert, 0, 1);
    const int first = tk_share(count, number, j->parts), own = tk_share(count, number + 1, j->parts) - first;
    gather_gradients(j, w, &p, choices + first, own);
    tk_product product = {own, (int)cols, p.height, .c = w->x, .a = w->y, .coarse = op->coarse};
    if (op->matrix) product.b = p.floats.data, product.b_format = p.floats.format;
    else product.panels = &p.panels;
    tk_gemm_alone(j->call->engine->tier, &product, w->gemm);
    for (int i = 0; i < own; i++) copy_floats(j->dx + choices[first + i] * cols, w->x + i * cols, cols);
}

/* dW += dy^T x */
static void add_gradient(const job *j, const workspace *w, int expert, int number, const int *choices, int count) {
    const tk_op *op = j->call->op;
    const tk_tier *tier = j->call->engine->tier;
    const size_t cols = op->experts.cols;
    const part p = part_of(op, 0, expert, number, j->parts);
    gather_gradients(j, w, &p, choices, count);
    gather_inputs(j, w, tk_input(j->call, 2), choices, count);
    for (int i = 0; op->block && i < count; i++)
        tier->round_values(w->x + i * cols, w->x + i * cols, (int)cols, TK_I8, op->block);
    tk_product product = {p.count, (int)cols, count, .a = w->y, .b = w->x, .coarse = op->coarse};
    product.c = op->gradient + (expert * op->experts.rows + p.first) * cols;
    product.a_transposed = product.accumulate = 1;
    tk_gemm_alone(tier, &product, w->gemm);
}

static void parts_task(const void *context, int first, int end, int thread) {
    const job *j = context;
    const int kind = j->call->op->kind;
    workspace w;
    lay_out_scratch(j, &w, tk_scratch(j->call->engine, thread, j->scratch_bytes));
    for (int item = first; item < end; item++) {
        const int expert = j->used[item / j->parts], number = item % j->parts;
        for (int place = j->starts[expert]; place < j->starts[expert + 1]; place += BLOCK) {
            const int count = min_int(BLOCK, j->starts[expert + 1] - place), *choices = j->order + place;
            if (kind == TK_EXPERTS) multiply(j, &w, expert, number, choices, count);
            else if (kind == TK_EXPERTS_TRANSPOSED) multiply_transposed(j, &w, expert, number, choices, count);
            else add_gradient(j, &w, expert, number, choices, count);
        }
    }
}

/* The gradient of an input that a token's choices share is the sum of theirs. */
static void add_choices(const void *context, int first, int end, int thread) {
    const job *j = context;
    const size_t cols = j->call->op->experts.cols;
    for (size_t token = first; token < (size_t)end; token++) {
        float *sum = zero_floats(tk_output(j->call) + token * cols, cols);
        for (int rank = 0; rank < j->chosen; rank++)
            j->call->engine->tier->add(sum, sum, j->dx + (token * j->chosen + rank) * cols, (int)cols);
    }
}

void tk_expert_products(const tk_call *call) {
    tk_engine *engine = call->engine;
    const tk_op *op = call->op;
    const tk_experts *e = &op->experts;
    job j = {.call = call, .chosen = op->other_width / 2, .dx = tk_output(call)};
    if (is_rounded(op)) j.x = tk_rounded_shape(op, op->targets[0].panels);
    char *memory = tk_shared(engine, lay_out_shared(&j, NULL));
    j.scratch_bytes = lay_out_scratch(&j, &(workspace){0}, NULL);
    if (!call->rows || !memory || !tk_reserve_scratch(engine, j.scratch_bytes)) return;
    lay_out_shared(&j, memory);
    sort_choices(&j);

    const int choices = call->rows * j.chosen, steps = ceil_div(e->rows, MOST_ABREAST * PANEL);
    if (is_rounded(op)) tk_share_out(engine, e->shared_input ? call->rows : choices, e->cols / 2, round_inputs, &j);
    const size_t step_cycles = (size_t)e->cols * (2 + choices / j.used_count) / 2;
    const int tasks = tk_task_count(engine, j.used_count * steps, step_cycles);
    j.parts = min_int(steps, ceil_div(min_int(tasks, 4 * engine->threads), j.used_count));
    tk_split(engine, j.used_count * j.parts, tasks > 1 ? j.used_count * j.parts : 1, parts_task, &j);
    if (op->kind == TK_EXPERTS_TRANSPOSED && e->shared_input)
        tk_share_out(engine, call->rows, (size_t)j.chosen * e->cols / 4, add_choices, &j);
}
