/* The products of a relu² feed-forward, of whose weights each token needs only some.
 *
 * A neuron whose gate is shut needs no row of `up`, and one whose output rounds to zero no column of `down`. They can
 * be skipped while orders.c keeps each neuron's weights together. */
#include "engine.h"

enum { MOST_NEURONS = 1024 }; /* that are listed at a time */

/* ---- Rows of `up`, for a lone token ---- */

void tk_lay_out_planes(int8_t *planes, const int8_t *codes, int depth) {
    for (int k = 0; k < depth; k += SPARSE_STEP)
        for (int word = 0; word < 16; word++)
            for (int q = 0; q < 4; q++) memcpy(planes + k + q * LINE + 4 * word, codes + k + 16 * word + 4 * q, 4);
}

void tk_multiply_open_rows(const tk_call *call, const tk_rounded *x, const int8_t *planes, const tk_tile *gates) {
    const tk_tier *tier = call->engine->tier;
    const tk_target *up = &call->op->targets[1];
    const tk_panels *w = up->panels;
    int open[MOST_NEURONS];
    int32_t sums[MOST_NEURONS];
    for (int first = gates->first_row, end; first < gates->end_row; first = end) {
        end = min_int(first + MOST_NEURONS, gates->end_row);
        const int count = tk_list_reaching(open, gates->y, first, end, rank_of(0.0f) + 1);
        for (int i = 0; i < end - first; i++) sums[i] = x->sums[0]; /* that of a row of zeros */
        tier->sum_rows(sums, first, w, planes, open, count);
        tier->scale_sums(w, x, sums, 1, &(tk_tile){first, end, 0, 1, up->bias, tk_buffer(call, up->out)});
    }
}

/* ---- Columns of `down`. Tokens go one by one past a block of them ---- */

enum {
    TASK_TOKENS = 64,        /* most tokens that share one pass over the weights */
    STREAM_FROM = 4,         /* tokens that between them need most of a block, which is then fetched whole */
    BLOCK_BYTES = 100 << 10, /* for a few tokens, and twice that for many. Two blocks stay in L2 */
};

typedef struct {
    const tk_call *call;
    const tk_panels *w;
    const tk_rounded *x;
    int token_parts, column_parts; /* a task has one of each */
    int32_t *sums;                 /* (tokens, column_parts, rows) */
} column_job;

/* Each part of the tokens reads all the weights, and each part of the columns has sums of its own for every token. So
 * the threads share out the tokens as far as each gets half of TASK_TOKENS, and the columns beyond that. */
static column_job plan_columns(const tk_call *call) {
    const int threads = call->engine->threads;
    column_job j = {call, call->op->targets[0].panels, .token_parts = 1};
    int ways = min_int(threads, ceil_div(call->rows, TASK_TOKENS / 2));
    while (threads % ways) ways--;
    const int worthwhile = tk_task_count(call->engine, j.w->depth / 16, (size_t)call->rows * j.w->rows / 4);
    j.token_parts = (int)round_up(ceil_div(call->rows, TASK_TOKENS), ways);
    j.column_parts = min_int(threads / ways, worthwhile);
    return j;
}

size_t tk_column_sums_bytes(const tk_call *call) {
    const column_job j = plan_columns(call);
    return (size_t)call->rows * j.column_parts * j.w->rows * sizeof *j.sums;
}

static int32_t *sums_of(const column_job *j, size_t token, int part) {
    return j->sums + (token * j->column_parts + part) * j->w->rows;
}

/* Makes a job of the columns whose `codes` are not zero, in the two lists. */
static void list_live(tk_columns *job, int *offsets, int8_t *inputs, const int8_t *codes, int columns) {
    const int bytes = job->lines * LINE;
    int count = 0;
    for (int column = 0; column < columns; column++) {
        const int8_t code = codes[column];
        offsets[count] = column * bytes;
        inputs[count] = code;
        count += code != 0;
    }
    for (int i = 0; i < COLUMNS_AHEAD + 4; i++) offsets[count + i] = count ? offsets[count - 1] : 0;
    memset(inputs + count, 0, 4);
    job->offsets = offsets;
    job->inputs = inputs;
    job->count = count;
}

static void column_task(const void *context, int task, int thread) {
    const column_job *j = context;
    const tk_panels *w = j->w;
    const int part = task % j->column_parts, token_part = task / j->column_parts, bytes = w->rows / 4;
    const int first_token = tk_share(j->call->rows, token_part, j->token_parts);
    const int tokens = tk_share(j->call->rows, token_part + 1, j->token_parts) - first_token;
    const int first = tk_share(w->depth, part, j->column_parts), last = tk_share(w->depth, part + 1, j->column_parts);
    const int size =
        tokens < STREAM_FROM ? MOST_NEURONS : min_int(MOST_NEURONS, (tokens > 16 ? 2 : 1) * BLOCK_BYTES / bytes);
    int offsets[MOST_NEURONS + COLUMNS_AHEAD + 4];
    int8_t inputs[MOST_NEURONS + 4];
    for (int t = 0; t < tokens; t++) memset(sums_of(j, first_token + t, part), 0, w->rows * sizeof *j->sums);
    for (int start = first; start < last; start += size) {
        const int columns = min_int(size, last - start), next = min_int(size, last - start - columns);
        for (int t = 0; t < tokens; t++) {
            tk_columns job = {.block = (const char *)w->lines + (size_t)start * bytes, .lines = bytes / LINE};
            job.sums = sums_of(j, first_token + t, part);
            list_live(&job, offsets, inputs, j->x->codes + (size_t)(first_token + t) * w->depth + start, columns);
            if (job.count && tokens >= STREAM_FROM && (start > first || t >= STREAM_FROM)) {
                job.stream = job.block + (size_t)(columns + tk_share(next, t, tokens)) * bytes;
                job.stream_step = min_int(LINE, ceil_div(LINE * next, tokens * job.count));
            }
            j->call->engine->tier->sum_columns(&job);
        }
    }
}

/* An item is a line's worth of one token's rows. */
static void add_up_parts(const void *context, int first, int end, int thread) {
    const column_job *j = context;
    const tk_target *down = j->call->op->targets;
    const int lines = j->w->rows / SPARSE_STEP;
    for (int item = first; item < end; item++) {
        const int t = item / lines, row = item % lines * SPARSE_STEP;
        const tk_tile tile = {row, row + SPARSE_STEP, t, t + 1, down->bias, tk_buffer(j->call, down->out)};
        j->call->engine->tier->scale_sums(j->w, j->x, sums_of(j, t, 0) + row, j->column_parts, &tile);
    }
}

void tk_multiply_live_columns(const tk_call *call, const tk_rounded *x, int32_t *sums) {
    column_job j = plan_columns(call);
    j.x = x;
    j.sums = sums;
    tk_parallel(call->engine, j.token_parts * j.column_parts, column_task, &j);
    const int items = call->rows * (j.w->rows / SPARSE_STEP);
    tk_share_out(call->engine, items, SPARSE_STEP / 2 * j.column_parts, add_up_parts, &j);
}
