/* Causal attention over the cache.
 *
 * A group is one key-value head with a run of tokens of one sequence; its rows are all the query
 * heads of those tokens, which share each load of a key or value. It takes three stages: scores
 * by blocks of 16 keys, softmax by rows, values by strips of 16 columns. No sum is ever split,
 * so the stages can be shared among threads in any way without changing a bit. */
#include "engine.h"

enum { GROUP_ROWS = 24 };

/* ---- The cache; tk_kv has its layout ---- */

static const tk_kv *kv_of(const tk_call *call) {
    return call->op->most_keys ? &call->step->cache->rings : &call->step->cache->whole;
}

/* The number of a (layer, slot, head) in the cache. */
static size_t head_index(const tk_call *call, int token, int head) {
    const size_t slot = (size_t)call->op->layer * kv_of(call)->slots + call->step->slots[token];
    return slot * call->op->kv_heads + head;
}

/* (head_dim, 16 positions) */
static char *key_block(const tk_call *call, size_t index, int block) {
    const tk_kv *c = kv_of(call);
    const size_t position = index * c->capacity + (size_t)block * PANEL;
    return (char *)c->keys + position * call->op->head_dim * format_bytes(c->format);
}

/* (capacity, 16 columns) */
static char *value_strip(const tk_call *call, size_t index, int strip) {
    const tk_kv *c = kv_of(call);
    const size_t strips_before = index * ceil_div(call->op->head_dim, PANEL) + strip;
    return (char *)c->values + strips_before * c->capacity * PANEL * format_bytes(c->format);
}

/* Stores `count` floats in `format`, at elements first, first + step and so on. */
static inline void scatter(void *to, size_t first, size_t step, const float *x, int count, int format, float factor) {
    if (format == TK_F16) {
        for (int i = 0; i < count; i++) ((uint16_t *)to)[first + i * step] = to_half(x[i]);
    } else if (format == TK_I8) {
        for (int i = 0; i < count; i++) ((int8_t *)to)[first + i * step] = to_int8(x[i] * factor);
    } else {
        for (int i = 0; i < count; i++) ((float *)to)[first + i * step] = x[i];
    }
}

/* An item is the key and the value of one head of one token. */
static void append_to_cache(const void *context, int first, int end, int thread) {
    const tk_call *call = context;
    const tk_kv *c = kv_of(call);
    const int dim = call->op->head_dim, heads = call->op->kv_heads;
    for (int item = first; item < end; item++) {
        const int token = item / heads, position = call->step->positions[token] % c->capacity;
        const size_t index = head_index(call, token, item % heads);
        const float *key = tk_input(call, 1) + (size_t)item * dim, *value = tk_input(call, 2) + (size_t)item * dim;
        float key_factor = 1, value_factor = 1;
        if (c->format == TK_I8) {
            key_factor = int8_factor(key, dim);
            value_factor = int8_factor(value, dim);
            c->key_scales[index * c->capacity + position] = 1 / key_factor;
            c->value_scales[index * c->capacity + position] = 1 / value_factor;
        }
        scatter(key_block(call, index, position / PANEL), position % PANEL, PANEL, key, dim, c->format, key_factor);
        for (int d = 0; d < dim; d += PANEL) {
            char *strip = value_strip(call, index, d / PANEL);
            scatter(strip, (size_t)position * PANEL, 1, value + d, min_int(PANEL, dim - d), c->format, value_factor);
        }
    }
}

/* ---- Groups ---- */

typedef struct {
    int token, tokens;
} run;

typedef struct {
    const tk_call *call;
    run *runs;
    int sharing;        /* query heads per key-value head */
    int most_rows;      /* of any group */
    size_t stride;      /* floats per row of scores */
    size_t group_bytes; /* working memory of a group */
    size_t mixed_bytes; /* a group's result: (most_rows, head_dim rounded up to 16) floats */
    char *memory;       /* all groups' working memory, if their stages are shared out */
    int parts;          /* tasks for each stage of a group */
    int groups_append;  /* no group needs another's new keys, so each stores its own, without a barrier */
} job;

typedef struct {
    int token, head, rows;
    int first, end;                   /* the positions that any of its tokens sees */
    int base;                         /* that of its first score: `first`, rounded down to a block */
    size_t index;                     /* its head_index */
    float *scores, *queries, *sums;   /* (rows, stride), (rows, head_dim) and (rows) */
    float *key_scales, *value_scales; /* (stride), from `base` on; NULL unless the cache is TK_I8 */
} group;

static size_t lay_out(const job *j, group *g, char *memory) {
    tk_arena arena = {.start = memory};
    g->scores = tk_take_floats(&arena, j->most_rows * j->stride);
    g->queries = tk_take_floats(&arena, (size_t)j->most_rows * j->call->op->head_dim);
    g->sums = tk_take_floats(&arena, j->most_rows);
    if (kv_of(j->call)->format == TK_I8) {
        g->key_scales = tk_take_floats(&arena, j->stride);
        g->value_scales = tk_take_floats(&arena, j->stride);
    }
    return arena.used;
}

static group group_at(const job *j, int number, char *memory) {
    const tk_call *call = j->call;
    const run r = j->runs[number / call->op->kv_heads];
    group g = {.token = r.token, .head = number % call->op->kv_heads, .rows = r.tokens * j->sharing};
    g.first = tk_first_key(call->op, call->step->positions[r.token]);
    g.end = call->step->positions[r.token] + r.tokens;
    g.base = g.first / PANEL * PANEL;
    g.index = head_index(call, g.token, g.head);
    lay_out(j, &g, memory);
    return g;
}

static int token_of(const job *j, const group *g, int row) { return g->token + row / j->sharing; }
static int head_of(const job *j, const group *g, int row) { return g->head * j->sharing + row % j->sharing; }

/* Where a row of a group sits in the queries and in the output. */
static size_t row_offset(const job *j, const group *g, int row) {
    const tk_op *op = j->call->op;
    return ((size_t)token_of(j, g, row) * op->heads + head_of(j, g, row)) * op->head_dim;
}

/* Copies a group's queries side by side, and likewise the scales of its keys and values, which a ring may part. */
static void gather(const job *j, const group *g) {
    const tk_kv *c = kv_of(j->call);
    const int dim = j->call->op->head_dim;
    for (int row = 0; row < g->rows; row += j->sharing)
        copy_floats(g->queries + row * dim, tk_input(j->call, 0) + row_offset(j, g, row), j->sharing * dim);
    for (int position = g->base; g->key_scales && position < g->end; position += PANEL) {
        const size_t at = g->index * c->capacity + position % c->capacity;
        copy_floats(g->key_scales + position - g->base, c->key_scales + at, PANEL);
        copy_floats(g->value_scales + position - g->base, c->value_scales + at, PANEL);
    }
}

/* ---- The three stages. Each call does one part of `parts`. Where a ring wraps, a product is cut in two. ---- */

static void score(const job *j, const group *g, int part, int parts) {
    const tk_call *call = j->call;
    const tk_kv *c = kv_of(call);
    const int dim = call->op->head_dim, blocks = ceil_div(g->end - g->base, PANEL), ring = c->capacity / PANEL;
    tk_strip product = {.a = {g->queries, dim, 1}, .rows = g->rows, .depth = dim, .b_format = c->format};
    product.b_apart = dim * PANEL, product.c_apart = PANEL;
    const int end = tk_share(blocks, part + 1, parts);
    for (int block = tk_share(blocks, part, parts); block < end; block += product.strips) {
        const int stored = (g->base / PANEL + block) % ring;
        product.b = key_block(call, g->index, stored);
        product.c = (tk_rows){g->scores + block * PANEL, j->stride};
        product.strips = min_int(end - block, ring - stored);
        call->engine->tier->strip(&product);
    }
}

static void weigh(const job *j, const group *g, int part, int parts) {
    const tk_call *call = j->call;
    const tk_op *op = call->op;
    const tk_tier *tier = call->engine->tier;
    for (int row = tk_share(g->rows, part, parts); row < tk_share(g->rows, part + 1, parts); row++) {
        float *scores = g->scores + row * j->stride;
        const int position = call->step->positions[token_of(j, g, row)];
        const int count = position + 1 - g->base, seen = position + 1 - tk_first_key(op, position);
        const float slope = op->slopes ? op->slopes[head_of(j, g, row)] : 0;
        g->sums[row] = tier->softmax(scores, count, seen, op->factor, slope, g->key_scales, g->value_scales);
        for (int later = count; later < g->end - g->base; later++) scores[later] = 0;
    }
}

static void mix(const job *j, const group *g, int part, int parts, float *mixed) {
    const tk_call *call = j->call;
    const tk_kv *c = kv_of(call);
    const int dim = call->op->head_dim, strips = ceil_div(dim, PANEL);
    const int first = tk_share(strips, part, parts), end = tk_share(strips, part + 1, parts), wide = strips * PANEL;
    tk_strip product = {.c = {mixed + first * PANEL, wide}, .rows = g->rows, .b_format = c->format};
    product.strips = end - first, product.b_apart = (size_t)c->capacity * PANEL, product.c_apart = PANEL;
    for (int position = g->first; position < g->end; position += product.depth) {
        const int stored = position % c->capacity;
        product.a = (tk_view){g->scores + position - g->base, j->stride, 1};
        product.b = value_strip(call, g->index, first) + (size_t)stored * PANEL * format_bytes(c->format);
        product.depth = min_int(g->end - position, c->capacity - stored);
        product.accumulate = position > g->first;
        call->engine->tier->strip(&product);
    }
    for (int row = 0; row < g->rows; row++) {
        float *y = tk_output(call) + row_offset(j, g, row), factor = 1 / g->sums[row];
        for (int i = first * PANEL; i < min_int(end * PANEL, dim); i++) y[i] = mixed[row * wide + i] * factor;
    }
}

/* ---- A task for each group, or several for each stage ---- */

static void whole_group_task(const void *context, int task, int thread) {
    const job *j = context;
    char *memory = tk_scratch(j->call->engine, thread, j->group_bytes + j->mixed_bytes);
    const group g = group_at(j, task, memory);
    for (int row = 0; j->groups_append && row < g.rows; row += j->sharing) {
        const int item = token_of(j, &g, row) * j->call->op->kv_heads + g.head;
        append_to_cache(j->call, item, item + 1, thread);
    }
    gather(j, &g);
    score(j, &g, 0, 1);
    weigh(j, &g, 0, 1);
    mix(j, &g, 0, 1, (float *)(memory + j->group_bytes));
}

static void attend_by_groups(const job *j, int groups, size_t group_cycles) {
    tk_engine *engine = j->call->engine;
    if (!tk_reserve_scratch(engine, j->group_bytes + j->mixed_bytes)) return;
    if (tk_task_count(engine, groups, group_cycles) > 1) {
        tk_parallel(engine, groups, whole_group_task, j);
    } else {
        for (int number = 0; number < groups; number++) whole_group_task(j, number, 0);
    }
}

static group shared_group(const job *j, int number) { return group_at(j, number, j->memory + number * j->group_bytes); }

static void score_task(const void *context, int task, int thread) {
    const job *j = context;
    const group g = shared_group(j, task / j->parts);
    score(j, &g, task % j->parts, j->parts);
}

static void weigh_task(const void *context, int task, int thread) {
    const job *j = context;
    const group g = shared_group(j, task / j->parts);
    weigh(j, &g, task % j->parts, j->parts);
}

static void mix_task(const void *context, int task, int thread) {
    const job *j = context;
    const group g = shared_group(j, task / j->parts);
    mix(j, &g, task % j->parts, j->parts, tk_scratch(j->call->engine, thread, j->mixed_bytes));
}

static void attend_by_stages(job *j, int groups) {
    tk_engine *engine = j->call->engine;
    if (!tk_reserve_scratch(engine, j->mixed_bytes)) return;
    for (j->parts = 2; tk_uneven(engine, groups * j->parts);) j->parts++;
    for (int number = 0; number < groups; number++) {
        const group g = shared_group(j, number);
        gather(j, &g);
    }
    tk_parallel(engine, groups * j->parts, score_task, j);
    tk_parallel(engine, groups * j->parts, weigh_task, j);
    tk_parallel(engine, groups * j->parts, mix_task, j);
}

/* Cuts the step into runs, lists them in `runs` if given, and returns their number. */
static int find_runs(const tk_step *step, int longest, run *runs) {
    int count = 0;
    for (int first = 0, end = 0; first < step->tokens; first = end, count++) {
        while (end < min_int(first + longest, step->tokens) && step->slots[end] == step->slots[first]) end++;
        if (runs) runs[count] = (run){first, end - first};
    }
    return count;
}

/* Whether each run is of another sequence, as when they decode. Only a few runs are worth comparing. */
static int are_independent(const tk_step *step, const run *runs, int count) {
    for (int i = 0; i < count; i++)
        for (int other = 0; other < i; other++)
            if (i > 64 || step->slots[runs[i].token] == step->slots[runs[other].token]) return 0;
    return 1;
}

void tk_attend(const tk_call *call) {
    tk_engine *engine = call->engine;
    const tk_op *op = call->op;
    job j = {.call = call, .sharing = op->heads / op->kv_heads};
    const int longest = min_int(call->rows, ceil_div(GROUP_ROWS, j.sharing));
    const int whole = tk_longest_sequence(call->step);
    const int keys = op->most_keys ? min_int(whole, op->most_keys + longest + PANEL) : whole; /* scores of a group */
    const int runs = find_runs(call->step, longest, NULL), groups = runs * op->kv_heads;
    j.most_rows = longest * j.sharing;
    j.stride = tk_score_stride(keys);
    j.group_bytes = lay_out(&j, &(group){0}, NULL);
    j.mixed_bytes = j.most_rows * round_up(op->head_dim, PANEL) * sizeof(float);

    /* A few long groups would leave threads idle, so their stages are shared out. */
    const size_t group_cycles = (size_t)keys * op->head_dim * (j.most_rows + 4) / 8;
    const int by_stages = tk_uneven(engine, groups) && tk_task_count(engine, 2, group_cycles / 6) > 1;
    const size_t stage_bytes = by_stages ? groups * j.group_bytes : 0;
    if (!(j.memory = tk_shared(engine, stage_bytes + runs * sizeof(run)))) return;
    j.runs = (run *)(j.memory + stage_bytes);
    find_runs(call->step, longest, j.runs);

    const size_t append_cycles = 24 * op->head_dim; /* a key goes to lines that have long left the caches */
    j.groups_append = !by_stages && are_independent(call->step, j.runs, runs);
    if (!j.groups_append) tk_share_out(engine, call->rows * op->kv_heads, append_cycles, append_to_cache, call);
    if (by_stages) attend_by_stages(&j, groups);
    else attend_by_groups(&j, groups, group_cycles + j.groups_append * append_cycles);
}
