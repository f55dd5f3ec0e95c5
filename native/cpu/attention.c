/* Causal attention over the cache.
 *
 * A group is one key-value head with a run of tokens of one sequence; its rows are all the query
 * heads of those tokens, which share each load of a key or value. It takes three stages: scores
 * by blocks of 16 keys, softmax by rows, values by strips of 16 columns. No sum is ever split,
 * so the stages can be shared among threads in any way without changing a bit. */
#include "engine.h"

enum { GROUP_ROWS = 24 };

typedef struct {
    int token, tokens;
} run;

typedef struct {
    const tk_call *call;
    const run *runs;
    int sharing;        /* query heads per key-value head */
    int most_rows;      /* of any group */
    size_t stride;      /* floats per row of scores */
    size_t group_bytes; /* working memory of a group */
    char *memory;       /* all groups' working memory, if their stages are shared out */
    int parts;
} job;

typedef struct {
    int token, head, rows, keys; /* keys: how many the last token sees */
    size_t index;                /* of its (layer, slot, head) in the cache */
    float *scores, *queries, *sums;
} group;

static size_t head_index(const tk_call *call, int token, int head) {
    return ((size_t)call->op->mode * call->step->cache->slots + call->step->slots[token]) * call->op->kv_heads + head;
}

static char *key_block(const tk_call *call, size_t index, int block) {
    const tk_cache *c = call->step->cache;
    return (char *)c->keys + (index * c->capacity + (size_t)block * PANEL) * call->op->head_dim * (format_bits(c->format) / 8);
}

static char *value_strip(const tk_call *call, size_t index, int strip) {
    const tk_cache *c = call->step->cache;
    return (char *)c->values + (index * ceil_div(call->op->head_dim, PANEL) + strip) * c->capacity * PANEL * (format_bits(c->format) / 8);
}

/* Stores `count` floats in `format`, at elements first, first + step and so on. */
static inline void scatter(void *to, size_t first, size_t step, const float *x, int count, int format, float factor) {
    if (format == TK_F16) for (int i = 0; i < count; i++) ((uint16_t *)to)[first + i * step] = to_half(x[i]);
    else if (format == TK_I8) for (int i = 0; i < count; i++) ((int8_t *)to)[first + i * step] = to_int8(x[i] * factor);
    else for (int i = 0; i < count; i++) ((float *)to)[first + i * step] = x[i];
}

static void remember_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_call *call = j->call;
    const tk_cache *c = call->step->cache;
    const int dim = call->op->head_dim, heads = call->op->kv_heads, items = heads * call->rows;
    (void)thread;
    for (int i = tk_share(items, task, j->parts); i < tk_share(items, task + 1, j->parts); i++) {
        int head = i % heads, token = i / heads, position = call->step->positions[token];
        size_t index = head_index(call, token, head), at = ((size_t)token * heads + head) * dim;
        const float *key = tk_buffer(call, call->op->in[1]) + at, *value = tk_buffer(call, call->op->in[2]) + at;
        float key_factor = 1, value_factor = 1;
        if (c->format == TK_I8) {
            c->key_scales[index * c->capacity + position] = 1 / (key_factor = int8_factor(key, dim));
            c->value_scales[index * c->capacity + position] = 1 / (value_factor = int8_factor(value, dim));
        }
        scatter(key_block(call, index, position / PANEL), position % PANEL, PANEL, key, dim, c->format, key_factor);
        for (int d = 0; d < dim; d += PANEL)
            scatter(value_strip(call, index, d / PANEL), (size_t)position * PANEL, 1, value + d, min_int(PANEL, dim - d), c->format, value_factor);
    }
}

static group group_at(const job *j, int number, void *memory) {
    const tk_call *call = j->call;
    run r = j->runs[number / call->op->kv_heads];
    group g = {.token = r.token, .head = number % call->op->kv_heads, .rows = r.tokens * j->sharing, .scores = memory};
    g.keys = call->step->positions[r.token] + r.tokens;
    g.index = head_index(call, g.token, g.head);
    g.queries = g.scores + j->most_rows * j->stride;
    g.sums = g.queries + (size_t)j->most_rows * call->op->head_dim;
    return g;
}

/* Where a row of a group sits in the queries and in the output. */
static size_t row_offset(const job *j, const group *g, int row) {
    const tk_op *op = j->call->op;
    return ((size_t)(g->token + row / j->sharing) * op->heads + g->head * j->sharing + row % j->sharing) * op->head_dim;
}

static void gather_queries(const job *j, const group *g) {
    int dim = j->call->op->head_dim;
    for (int row = 0; row < g->rows; row += j->sharing)
        memcpy(g->queries + row * dim, tk_buffer(j->call, j->call->op->in[0]) + row_offset(j, g, row), j->sharing * dim * sizeof(float));
}

static void score(const job *j, const group *g, int part, int parts) {
    const tk_call *call = j->call;
    int dim = call->op->head_dim, blocks = ceil_div(g->keys, PANEL), end = tk_share(blocks, part + 1, parts);
    tk_strip product = {NULL, g->queries, NULL, j->stride, dim, 1, g->rows, dim, call->step->cache->format, 0};
    for (int block = tk_share(blocks, part, parts); block < end; block++) {
        product.c = g->scores + block * PANEL;
        product.b = key_block(call, g->index, block);
        call->engine->tier->strip(&product);
    }
}

static void weigh(const job *j, const group *g, int part, int parts) {
    const tk_call *call = j->call;
    const tk_cache *c = call->step->cache;
    const float *slopes = call->op->vectors[0];
    const float *before = c->format == TK_I8 ? c->key_scales + g->index * c->capacity : NULL;
    const float *after = c->format == TK_I8 ? c->value_scales + g->index * c->capacity : NULL;
    for (int row = tk_share(g->rows, part, parts); row < tk_share(g->rows, part + 1, parts); row++) {
        float *scores = g->scores + row * j->stride;
        int seen = call->step->positions[g->token + row / j->sharing] + 1;
        float slope = slopes ? slopes[g->head * j->sharing + row % j->sharing] : 0;
        g->sums[row] = call->engine->tier->softmax(scores, seen, call->op->number, slope, before, after);
        for (int later = seen; later < g->keys; later++) scores[later] = 0;
    }
}

static void mix(const job *j, const group *g, int part, int parts, float *mixed) {
    const tk_call *call = j->call;
    int dim = call->op->head_dim, strips = ceil_div(dim, PANEL);
    for (int strip = tk_share(strips, part, parts); strip < tk_share(strips, part + 1, parts); strip++) {
        const void *values = value_strip(call, g->index, strip);
        call->engine->tier->strip(&(tk_strip){mixed, g->scores, values, PANEL, j->stride, 1, g->rows, g->keys, call->step->cache->format, 0});
        for (int row = 0, count = min_int(PANEL, dim - strip * PANEL); row < g->rows; row++) {
            float *y = tk_buffer(call, call->op->out) + row_offset(j, g, row) + strip * PANEL, factor = 1 / g->sums[row];
            for (int i = 0; i < count; i++) y[i] = mixed[row * PANEL + i] * factor;
        }
    }
}

static void whole_group_task(const void *context, int task, int thread) {
    const job *j = context;
    char *memory = tk_scratch(j->call->engine, thread);
    group g = group_at(j, task, memory);
    gather_queries(j, &g);
    score(j, &g, 0, 1);
    weigh(j, &g, 0, 1);
    mix(j, &g, 0, 1, (float *)(memory + j->group_bytes));
}

static group shared_group(const job *j, int number) { return group_at(j, number, j->memory + number * j->group_bytes); }

static void score_task(const void *context, int task, int thread) {
    const job *j = context;
    group g = shared_group(j, task / j->parts);
    (void)thread;
    score(j, &g, task % j->parts, j->parts);
}

static void weigh_task(const void *context, int task, int thread) {
    const job *j = context;
    group g = shared_group(j, task / j->parts);
    (void)thread;
    weigh(j, &g, task % j->parts, j->parts);
}

static void mix_task(const void *context, int task, int thread) {
    const job *j = context;
    group g = shared_group(j, task / j->parts);
    mix(j, &g, task % j->parts, j->parts, tk_scratch(j->call->engine, thread));
}

/* Cuts the step into runs, lists them in `runs` unless that is NULL, and returns their number. */
static int find_runs(const tk_step *step, int longest, run *runs) {
    int count = 0;
    for (int token = 0, tokens; token < step->tokens; token += tokens, count++) {
        for (tokens = 1; tokens < longest && token + tokens < step->tokens && step->slots[token + tokens] == step->slots[token];) tokens++;
        if (runs) runs[count] = (run){token, tokens};
    }
    return count;
}

void tk_attend(const tk_call *call) {
    tk_engine *engine = call->engine;
    const tk_op *op = call->op;
    job j = {.call = call, .sharing = op->heads / op->kv_heads};
    int longest = min_int(call->rows, ceil_div(GROUP_ROWS, j.sharing)), keys = 0;
    int runs = find_runs(call->step, longest, NULL), groups = runs * op->kv_heads;
    for (int t = 0; t < call->rows; t++) keys = max_int(keys, call->step->positions[t] + 1);
    j.most_rows = longest * j.sharing;
    j.stride = round_up(keys, 2 * PANEL) + PANEL; /* an odd number of lines spreads rows over cache sets */
    j.group_bytes = round_up(j.most_rows * (j.stride + op->head_dim + 1) * sizeof(float), LINE);

    /* A few long groups would leave threads idle, so their stages are shared out. */
    size_t group_cycles = (size_t)keys * op->head_dim * (j.most_rows + 4) / 8;
    int split = groups % engine->threads && groups < 4 * engine->threads && tk_task_count(engine, 2, group_cycles / 6) > 1;
    size_t run_bytes = round_up(runs * sizeof(run), LINE), mixed_bytes = j.most_rows * PANEL * sizeof(float);
    if (!tk_reserve(engine, run_bytes + (split ? groups * j.group_bytes : 0), j.group_bytes + mixed_bytes)) return;
    find_runs(call->step, longest, (run *)engine->shared.data);
    j.runs = (const run *)engine->shared.data;
    j.memory = engine->shared.data + run_bytes;

    j.parts = tk_task_count(engine, call->rows * op->kv_heads, 8 * op->head_dim);
    tk_parallel(engine, j.parts, remember_task, &j);
    if (!split) {
        if (tk_task_count(engine, groups, group_cycles) > 1) tk_parallel(engine, groups, whole_group_task, &j);
        else for (int g = 0; g < groups; g++) whole_group_task(&j, g, 0);
        return;
    }
    for (j.parts = 2; groups * j.parts % engine->threads && groups * j.parts < 4 * engine->threads;) j.parts++;
    for (int number = 0; number < groups; number++) {
        group g = shared_group(&j, number);
        gather_queries(&j, &g);
    }
    tk_parallel(engine, groups * j.parts, score_task, &j);
    tk_parallel(engine, groups * j.parts, weigh_task, &j);
    tk_parallel(engine, groups * j.parts, mix_task, &j);
}
