/* Integer weights times rounded inputs: rounds once, then shares out up to three products. */
#include "engine.h"

/* Tokens whose codes stay in L2 while the dot kernel walks a range of panels. */
enum { DOT_BLOCK = 64 };

typedef struct {
    const tk_call *call;
    tk_rounded x;
    char *interleaved;
    int round_tasks;
    int table_tokens, table_tiles; /* the first tokens go by table, the rest by dot products */
    int row_blocks[3], all_row_blocks;
    int panels, panel_parts;
    int token_parts; /* of a product by permutes, which takes all the tokens */
} product;

static void round_task(const void *context, int task, int thread) {
    const product *p = context;
    const tk_call *call = p->call;
    const tk_tier *tier = call->engine->tier;
    int first, end, cols = call->op->in_width;
    if (task < p->table_tiles) {
        first = task * TABLE_TOKENS;
        end = min_int(first + TABLE_TOKENS, p->table_tokens);
    } else {
        first = p->table_tokens + tk_share(call->rows - p->table_tokens, task - p->table_tiles, p->round_tasks);
        end = p->table_tokens + tk_share(call->rows - p->table_tokens, task - p->table_tiles + 1, p->round_tasks);
    }
    const float *x = tk_buffer(call, call->op->in[0]);
    for (int t = first; t < end; t++) {
        tk_catch_up(call, t, thread);
        tier->round_row(&p->x, t, x + (size_t)t * cols, cols, call->op->block);
    }
    if (task < p->table_tiles) tier->interleave(p->interleaved + task * tk_interleaved_bytes(&p->x), &p->x, first, end);
}

static tk_tile tile_of(const product *p, const tk_target *target, int first_panel, int end_panel, int first_token, int end_token) {
    int end_row = min_int(end_panel * PANEL, target->panels->rows);
    return (tk_tile){first_panel * PANEL, end_row, first_token, end_token, target->bias, tk_buffer(p->call, target->out)};
}

/* Neighbouring tasks share their weights, which so come from memory once. */
static void table_task(const product *p, int task, int thread) {
    int tile = task % p->table_tiles, block = task / p->table_tiles, i = 0;
    while (block >= p->row_blocks[i]) block -= p->row_blocks[i++];
    const tk_target *target = &p->call->op->targets[i];
    int panels = ceil_div(target->panels->rows, PANEL), first = tile * TABLE_TOKENS;
    tk_tile part = tile_of(p, target, tk_share(panels, block, p->row_blocks[i]), tk_share(panels, block + 1, p->row_blocks[i]),
                           first, min_int(first + TABLE_TOKENS, p->table_tokens));
    const tk_engine *engine = p->call->engine;
    engine->tier->table(target->panels, &p->x, p->interleaved + tile * tk_interleaved_bytes(&p->x), &part, tk_scratch(engine, thread));
}

static void permute_task(const void *context, int task, int thread) {
    const product *p = context;
    int part = task / p->all_row_blocks, block = task % p->all_row_blocks, i = 0;
    while (block >= p->row_blocks[i]) block -= p->row_blocks[i++];
    const tk_target *target = &p->call->op->targets[i];
    int steps = ceil_div(target->panels->rows, PERMUTE_STEP), quads = ceil_div(p->call->rows, 4), size = PERMUTE_STEP / PANEL;
    tk_tile tile = tile_of(p, target, size * tk_share(steps, block, p->row_blocks[i]), size * tk_share(steps, block + 1, p->row_blocks[i]),
                           4 * tk_share(quads, part, p->token_parts), min_int(4 * tk_share(quads, part + 1, p->token_parts), p->call->rows));
    p->call->engine->tier->permute(target->panels, &p->x, &tile, tk_scratch(p->call->engine, thread));
}

/* The targets' panels count as one list, so that threads get equal shares of it. */
static void dot_task(const product *p, int task) {
    const tk_op *op = p->call->op;
    int part = task % p->panel_parts, token = p->table_tokens + task / p->panel_parts * DOT_BLOCK;
    int first = tk_share(p->panels, part, p->panel_parts), end = tk_share(p->panels, part + 1, p->panel_parts);
    for (const tk_target *target = op->targets; end > 0; target++) {
        int panels = ceil_div(target->panels->rows, PANEL);
        tk_tile tile = tile_of(p, target, max_int(first, 0), min_int(end, panels), token, min_int(token + DOT_BLOCK, p->call->rows));
        if (first < panels) p->call->engine->tier->dot(target->panels, &p->x, &tile);
        first -= panels;
        end -= panels;
    }
}

static void product_task(const void *context, int task, int thread) {
    const product *p = context;
    int table_tasks = p->table_tiles * p->all_row_blocks;
    if (task < table_tasks) table_task(p, task, thread);
    else dot_task(p, task - table_tasks);
}

/* Decides which tokens go by table, and in which blocks of rows. */
static void plan_tables(product *p) {
    const tk_engine *engine = p->call->engine;
    const tk_op *op = p->call->op;
    int tokens = p->call->rows, rest = tokens % TABLE_TOKENS, from = engine->tier->table_from;
    /* Building the tables costs as much as looking up some 150 rows. */
    if (op->targets[0].panels->format != TK_TRITS || !from || p->panels * PANEL < 192 * op->target_count) return;
    p->table_tokens = rest >= from ? tokens : tokens - rest;
    p->table_tiles = ceil_div(p->table_tokens, TABLE_TOKENS);
    if (!p->table_tiles) return;
    int for_balance = p->table_tiles % engine->threads && p->table_tiles < 4 * engine->threads ? engine->threads : 1;
    for (int i = 0; i < op->target_count; i++) {
        int rows = op->targets[i].panels->rows;
        int fewest = ceil_div(rows, TABLE_ROWS);
        p->row_blocks[i] = max_int(fewest, min_int((int)round_up(fewest, for_balance), rows / 256));
        p->all_row_blocks += p->row_blocks[i];
    }
}

/* Each block of rows builds every token's tables again, and each part of the tokens decodes every
 * row again. Threads take parts of the tokens where there are enough: the results then stay on their cores. */
static void plan_permutes(product *p) {
    const tk_engine *engine = p->call->engine;
    const tk_op *op = p->call->op;
    int tokens = p->call->rows, rows = op->targets[0].panels->rows;
    if (!engine->tier->permute || op->targets[0].panels->format != TK_TRITS) return;
    if (tokens < PERMUTE_FROM || op->segment < PERMUTE_STEP || rows < 192) return;
    int parts = max_int(1, min_int(engine->threads, tokens / 64)), blocks = ceil_div(rows, PERMUTE_ROWS);
    while (blocks * parts % engine->threads && blocks * parts < 4 * engine->threads) blocks++;
    p->token_parts = parts;
    for (int i = 0; i < op->target_count; i++) {
        int own = op->targets[i].panels->rows;
        p->row_blocks[i] = max_int(ceil_div(own, PERMUTE_ROWS), min_int(blocks, own / PERMUTE_STEP));
        p->all_row_blocks += p->row_blocks[i];
    }
}

void tk_matmul_int8(const tk_call *call) {
    tk_engine *engine = call->engine;
    const tk_op *op = call->op;
    const tk_panels *w = op->targets[0].panels;
    product p = {.call = call, .x = {w->depth, op->segment, ceil_div(w->depth, op->segment), NULL, NULL, NULL}};
    for (int i = 0; i < op->target_count; i++) p.panels += ceil_div(op->targets[i].panels->rows, PANEL);
    plan_tables(&p);
    plan_permutes(&p);

    size_t code_bytes = round_up((size_t)call->rows * w->depth, LINE);
    size_t scale_bytes = round_up((size_t)call->rows * p.x.segments * 4, LINE);
    size_t shared = code_bytes + 2 * scale_bytes + p.table_tiles * tk_interleaved_bytes(&p.x);
    if (!tk_reserve(engine, shared, p.token_parts ? PERMUTE_SCRATCH : p.table_tiles ? TABLE_SCRATCH : 0)) return;
    p.x.codes = (int8_t *)engine->shared.data;
    p.x.scales = (float *)(engine->shared.data + code_bytes);
    p.x.sums = (int32_t *)(engine->shared.data + code_bytes + scale_bytes);
    p.interleaved = engine->shared.data + code_bytes + 2 * scale_bytes;

    int dot_tokens = call->rows - p.table_tokens;
    p.round_tasks = tk_task_count(engine, dot_tokens, (size_t)w->depth * (1 + call->pending) / 2);
    tk_parallel(engine, p.table_tiles + p.round_tasks, round_task, &p);
    if (p.token_parts) {
        tk_parallel(engine, p.all_row_blocks * p.token_parts, permute_task, &p);
        return;
    }

    p.panel_parts = tk_task_count(engine, p.panels, tk_panel_bytes(w) / 16 * (2 + min_int(dot_tokens, DOT_BLOCK)));
    tk_parallel(engine, p.table_tiles * p.all_row_blocks + p.panel_parts * ceil_div(dot_tokens, DOT_BLOCK), product_task, &p);
}
