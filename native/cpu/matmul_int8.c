/* Integer weights times rounded inputs: rounds once, then shares out the products of all targets.
 *
 * Three kernels give the same sums. `dot` takes any weights and any number of tokens. Ternary weights meet many tokens
 * faster by lookup: `table` takes tiles of 32 tokens and leaves the rest to `dot`, and `permute` takes all or none.
 * The last target may be in an order in which sparse.c skips most of its weights. */
#include "engine.h"

enum {
    DOT_BLOCK = 64,    /* tokens whose codes stay in L2 while `dot` walks a range of panels */
    LOOKUP_ROWS = 192, /* fewest rows worth building tables for, which costs as much as looking up 150 */
    GATED_PARTS = 4,   /* most for a thread, if each ends in rows of `up`, for the first of which it must wait */
};

typedef struct {
    const tk_call *call;
    tk_rounded x;
    int last_order;                                  /* that of the last target */
    int8_t *planes;                                  /* for one in TK_BY_ROW, which follows the tiles of its gate */
    int32_t *column_sums;                            /* for one in TK_BY_COLUMN */
    int round_tasks;                                 /* for the tokens that are in no tile */
    int row_blocks[TK_MOST_TARGETS], all_row_blocks; /* of each target, for either lookup */
    int table_tokens, table_tiles;                   /* the first tokens go by table */
    char *interleaved;                               /* their codes, tile by tile */
    int token_parts;                                 /* for `permute`; 0 where it is not used */
    int panels, panel_parts;                         /* for `dot`: of all targets together */
} product;

static size_t lay_out(product *p, char *memory) {
    tk_arena arena = {.start = memory};
    tk_take_rounded(&arena, &p->x, p->call->rows);
    p->interleaved = tk_take(&arena, p->table_tiles * tk_interleaved_bytes(&p->x));
    if (p->last_order == TK_BY_ROW) p->planes = tk_take(&arena, p->x.depth);
    if (p->last_order == TK_BY_COLUMN) p->column_sums = tk_take(&arena, tk_column_sums_bytes(p->call));
    return arena.used;
}

static char *interleaved_tile(const product *p, int tile) {
    return p->interleaved + tile * tk_interleaved_bytes(&p->x);
}

static void round_tokens(const product *p, int first, int end, int thread) {
    const tk_call *call = p->call;
    const int cols = call->op->in_width;
    for (int t = first; t < end; t++) {
        tk_run_pending_row(call, t, thread);
        call->engine->tier->round_row(&p->x, t, tk_input_row(call, call->op, 0, t, thread), cols, call->op->block);
    }
    if (p->planes) tk_lay_out_planes(p->planes, p->x.codes, p->x.depth);
}

/* Rounds one tile, or a part of the other tokens. */
static void round_task(const void *context, int task, int thread) {
    const product *p = context;
    if (task < p->table_tiles) {
        const int first = task * TABLE_TOKENS, end = min_int(first + TABLE_TOKENS, p->table_tokens);
        round_tokens(p, first, end, thread);
        p->call->engine->tier->interleave(interleaved_tile(p, task), &p->x, first, end);
    } else {
        const int part = task - p->table_tiles, rest = p->call->rows - p->table_tokens;
        const int first = tk_share(rest, part, p->round_tasks), end = tk_share(rest, part + 1, p->round_tasks);
        round_tokens(p, p->table_tokens + first, p->table_tokens + end, thread);
    }
}

static void round_all(const void *context) { round_task(context, 0, 0); }

static tk_tile tile_of(const product *p, const tk_target *target, int first_row, int end_row, int first_token,
                       int end_token) {
    end_row = min_int(end_row, target->panels->rows);
    return (tk_tile){first_row, end_row, first_token, end_token, target->bias, tk_buffer(p->call, target->out)};
}

typedef struct {
    const tk_target *target;
    int first, end;
} row_block;

/* Blocks are numbered across all targets, and begin at multiples of `step` rows. */
static row_block row_block_at(const product *p, int number, int step) {
    int i = 0;
    while (number >= p->row_blocks[i]) number -= p->row_blocks[i++];
    const tk_target *target = &p->call->op->targets[i];
    const int steps = ceil_div(target->panels->rows, step), blocks = p->row_blocks[i];
    return (row_block){target, step * tk_share(steps, number, blocks), step * tk_share(steps, number + 1, blocks)};
}

/* Neighbouring tasks share weights, so those come from memory once. */
static void table_task(const product *p, int task, int thread) {
    const tk_engine *engine = p->call->engine;
    const row_block rows = row_block_at(p, task / p->table_tiles, PANEL);
    const int number = task % p->table_tiles, first = number * TABLE_TOKENS;
    const int end = min_int(first + TABLE_TOKENS, p->table_tokens);
    const tk_tile tile = tile_of(p, rows.target, rows.first, rows.end, first, end);
    void *scratch = tk_scratch(engine, thread, TABLE_SCRATCH);
    engine->tier->table(rows.target->panels, &p->x, interleaved_tile(p, number), &tile, scratch);
}

/* Tokens are shared out in fours, the height of the kernel's tile. */
static void permute_task(const void *context, int task, int thread) {
    const product *p = context;
    const tk_engine *engine = p->call->engine;
    const row_block rows = row_block_at(p, task % p->all_row_blocks, PERMUTE_STEP);
    const int part = task / p->all_row_blocks, fours = ceil_div(p->call->rows, 4);
    const int first = 4 * tk_share(fours, part, p->token_parts), end = 4 * tk_share(fours, part + 1, p->token_parts);
    const tk_tile tile = tile_of(p, rows.target, rows.first, rows.end, first, min_int(end, p->call->rows));
    engine->tier->permute(rows.target->panels, &p->x, &tile, tk_scratch(engine, thread, PERMUTE_SCRATCH));
}

/* The targets' panels count as one list, so that threads get equal shares of it. */
static void dot_task(const product *p, int task) {
    const int part = task % p->panel_parts, token = p->table_tokens + task / p->panel_parts * DOT_BLOCK;
    const int end_token = min_int(token + DOT_BLOCK, p->call->rows);
    const int abreast = p->call->engine->tier->abreast, tiles = ceil_div(p->panels, abreast);
    int first = abreast * tk_share(tiles, part, p->panel_parts);
    int end = min_int(abreast * tk_share(tiles, part + 1, p->panel_parts), p->panels);
    for (const tk_target *target = p->call->op->targets; end > 0; target++) {
        const int panels = ceil_div(target->panels->rows, PANEL);
        const tk_tile tile = tile_of(p, target, max_int(first, 0) * PANEL, end * PANEL, token, end_token);
        if (first < panels) {
            tk_await_inputs(p->call->engine, target->panels, max_int(first, 0));
            p->call->engine->tier->dot(target->panels, &p->x, &tile);
            if (p->planes) tk_multiply_open_rows(p->call, &p->x, p->planes, &tile);
        }
        first -= panels;
        end -= panels;
    }
}

static void table_or_dot_task(const void *context, int task, int thread) {
    const product *p = context;
    const int table_tasks = p->table_tiles * p->all_row_blocks;
    if (task < table_tasks) table_task(p, task, thread);
    else dot_task(p, task - table_tasks);
}

/* Decides which tokens go by table, and in which blocks of rows. */
static void plan_tables(product *p) {
    const tk_engine *engine = p->call->engine;
    const tk_op *op = p->call->op;
    int tokens = p->call->rows, rest = tokens % TABLE_TOKENS, from = engine->tier->table_from;
    if (op->format != TK_TRITS || !from || p->panels * PANEL < LOOKUP_ROWS * op->target_count) return;
    p->table_tokens = rest >= from ? tokens : tokens - rest;
    p->table_tiles = ceil_div(p->table_tokens, TABLE_TOKENS);
    if (!p->table_tiles) return;
    int for_balance = tk_uneven(engine, p->table_tiles) ? engine->threads : 1;
    for (int i = 0; i < op->target_count; i++) {
        int rows = op->targets[i].panels->rows;
        int fewest = ceil_div(rows, TABLE_ROWS);
        p->row_blocks[i] = max_int(fewest, min_int((int)round_up(fewest, for_balance), rows / 256));
        p->all_row_blocks += p->row_blocks[i];
    }
}

/* Each block of rows builds every token's tables again, and each part of the tokens decodes every
 * row again. Threads take parts of the tokens where there are enough: the results then stay on their cores.
 * Parts of 128 cost no more than larger ones, and let a fast core take over from a slow one. */
static void plan_permutes(product *p) {
    const tk_engine *engine = p->call->engine;
    const tk_op *op = p->call->op;
    int tokens = p->call->rows, rows = op->targets[0].panels->rows;
    if (!engine->tier->permute || op->format != TK_TRITS) return;
    if (tokens < PERMUTE_FROM || op->segment < PERMUTE_STEP || rows < LOOKUP_ROWS) return;
    const int parts = max_int(tokens / 128, min_int(engine->threads, tokens / PERMUTE_FROM));
    int blocks = ceil_div(rows, PERMUTE_ROWS);
    while (tk_uneven(engine, blocks * parts)) blocks++;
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
    product p = {.call = call, .x = tk_rounded_shape(op, w)};
    p.last_order = op->targets[op->target_count - 1].panels->order;
    for (int i = 0; i < op->target_count - (p.last_order == TK_BY_ROW); i++)
        p.panels += ceil_div(op->targets[i].panels->rows, PANEL);
    if (p.last_order != TK_BY_COLUMN) {
        plan_tables(&p);
        plan_permutes(&p);
    }

    char *memory = tk_shared(engine, lay_out(&p, NULL));
    const size_t scratch_bytes = p.token_parts ? PERMUTE_SCRATCH : p.table_tiles ? TABLE_SCRATCH : 0;
    if (!memory || !tk_reserve_scratch(engine, scratch_bytes)) return;
    lay_out(&p, memory);

    int dot_tokens = call->rows - p.table_tokens;
    p.round_tasks = tk_task_count(engine, dot_tokens, (size_t)w->depth * (1 + call->pending) / 2);
    const int rounds_alone = p.round_tasks == 1 && !p.table_tiles && !p.token_parts && !p.column_sums;
    if (!rounds_alone) tk_parallel(engine, p.table_tiles + p.round_tasks, round_task, &p);
    if (p.column_sums) {
        tk_multiply_live_columns(call, &p.x, p.column_sums);
        return;
    }
    if (p.token_parts) {
        tk_parallel(engine, p.all_row_blocks * p.token_parts, permute_task, &p);
        return;
    }

    const size_t panel_cycles = tk_panel_bytes(w) / 16 * (2 + min_int(dot_tokens, DOT_BLOCK));
    const int abreast = engine->tier->abreast;
    p.panel_parts = tk_task_count(engine, ceil_div(p.panels, abreast), abreast * panel_cycles);
    if (p.planes) p.panel_parts = min_int(p.panel_parts, GATED_PARTS * engine->threads);
    const int dot_tasks = p.panel_parts * ceil_div(dot_tokens, DOT_BLOCK);
    const int tasks = p.table_tiles * p.all_row_blocks + dot_tasks;
    tk_parallel_after(engine, rounds_alone ? round_all : NULL, tasks, table_or_dot_task, &p);
}
