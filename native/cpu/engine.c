/* The thread pool. Threads share only atomics while they work; the monitor is for going to sleep. */
#include "engine.h"

#include "system.h"

struct tk_pool {
    monitor sleep;
    thread_handle workers[];
};

/* How long an idle worker spins before it sleeps: over the gap between decode steps. */
enum { SPIN_NANOSECONDS = 2000000 };

/* The least work that is worth handing to another core. Sanitised builds set it far lower. */
#ifndef TASK_CYCLES
#define TASK_CYCLES 6000
#endif

/* ThreadSanitizer sees a race only if two threads run the tasks, and a quick thread would steal them all. So under it
 * only a pool of an even size steals. */
#ifdef __SANITIZE_THREAD__
static int queues_to_visit(const tk_engine *e) { return e->threads % 2 ? 1 : e->threads; }
#else
static int queues_to_visit(const tk_engine *e) { return e->threads; }
#endif

static void relax(unsigned spins) {
    if (spins % 256 == 0) yield_core(); /* the thread we wait for may need this core */
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static uint64_t range_of(int first, int end) { return (uint64_t)end << 32 | (uint32_t)first; }
static int first_of(uint64_t range) { return (int)(uint32_t)range; }
static int end_of(uint64_t range) { return (int)(range >> 32); }
static int is_empty(uint64_t range) { return first_of(range) >= end_of(range); }

/* Runs tasks, from the front for the owner and from the back for thieves. Returns how many. */
static int take_tasks(tk_queue *queue, int own, int thread) {
    int done = 0;
    for (uint64_t range = atomic_load(&queue->range); !is_empty(range);) {
        const int first = first_of(range), end = end_of(range);
        const uint64_t rest = own ? range_of(first + 1, end) : range_of(first, end - 1);
        if (!atomic_compare_exchange_weak(&queue->range, &range, rest)) continue;
        queue->task(queue->context, own ? first : end - 1, thread);
        range = atomic_load(&queue->range);
        done++;
    }
    return done;
}

/* Empties the thread's own queue, and then the others. */
static void drain(tk_engine *e, int thread) {
    for (int i = 0; i < queues_to_visit(e); i++) {
        int done = take_tasks(&e->queues[(thread + i) % e->threads], i == 0, thread);
        if (done && atomic_fetch_sub(&e->unfinished, done) == done) return;
    }
}

static int wanted(tk_engine *e, int thread) {
    return !is_empty(atomic_load(&e->queues[thread].range)) || atomic_load(&e->closing);
}

static void await_job(tk_engine *e, int thread) {
    int64_t deadline = 0;
    for (unsigned spins = 1; !wanted(e, thread); spins++) {
        relax(spins);
        if (spins % 256) continue;
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
        if (nanoseconds() < deadline) continue;
        monitor_enter(&e->pool->sleep);
        atomic_fetch_add(&e->sleepers, 1);
        if (!wanted(e, thread)) monitor_wait(&e->pool->sleep);
        atomic_fetch_sub(&e->sleepers, 1);
        monitor_leave(&e->pool->sleep);
        deadline = 0;
    }
}

static THREAD_RESULT work(void *engine) {
    tk_engine *e = engine;
    int thread = atomic_fetch_add(&e->started, 1) + 1;
    while (await_job(e, thread), !atomic_load(&e->closing)) drain(e, thread);
    return 0;
}

static void wake_sleepers(tk_engine *e) {
    if (!atomic_load(&e->sleepers)) return;
    monitor_enter(&e->pool->sleep);
    monitor_wake_all(&e->pool->sleep);
    monitor_leave(&e->pool->sleep);
}

/* The caller waits for tasks, not for threads, so a descheduled worker delays nothing. */
void tk_parallel_after(tk_engine *e, void (*prepare)(const void *), int tasks, tk_task *task, const void *context) {
    if (tasks <= 1 || e->threads == 1) {
        if (prepare) prepare(context);
        for (int i = 0; i < tasks; i++) task(context, i, 0);
        return;
    }
    if (prepare) atomic_store(&e->preparing, 1);
    atomic_store(&e->unfinished, tasks);
    for (int thread = e->threads - 1, end = tasks; thread >= 0; thread--) {
        int first = tasks - tk_share(tasks, e->threads - thread, e->threads);
        if (first == end) continue;
        e->queues[thread].task = task;
        e->queues[thread].context = context;
        atomic_store(&e->queues[thread].range, range_of(first, end));
        end = first;
    }
    wake_sleepers(e);
    if (prepare) {
        prepare(context);
        atomic_store(&e->preparing, 0);
    }
    const int64_t start = e->cost ? nanoseconds() : 0;
    drain(e, 0);
    for (unsigned spins = 1; atomic_load(&e->unfinished); spins++) relax(spins);
    if (e->cost) e->cost->shared_nanoseconds += nanoseconds() - start, e->cost->barriers++;
}

void tk_parallel(tk_engine *e, int tasks, tk_task *task, const void *context) {
    tk_parallel_after(e, NULL, tasks, task, context);
}

void tk_await_inputs(tk_engine *e, const tk_panels *w, int panel) {
    enum { MOST_BYTES = 192 << 10 }; /* stays in any core's L2 */
    const volatile char *lines = tk_panel_lines(w, panel);
    const size_t left = tk_panel_lines(w, ceil_div(w->rows, PANEL)) - tk_panel_lines(w, panel);
    for (size_t at = 0; atomic_load(&e->preparing); at += LINE) {
        if (at < left && at < MOST_BYTES) (void)lines[at];
        else relax(at / LINE);
    }
}

typedef struct {
    tk_range_task *task;
    const void *context;
    int items, parts;
} split_job;

static void part_task(const void *context, int part, int thread) {
    const split_job *j = context;
    j->task(j->context, tk_share(j->items, part, j->parts), tk_share(j->items, part + 1, j->parts), thread);
}

void tk_split(tk_engine *e, int items, int parts, tk_range_task *task, const void *context) {
    if (parts == 1) task(context, 0, items, 0);
    else tk_parallel(e, parts, part_task, &(split_job){task, context, items, parts});
}

int tk_task_count(const tk_engine *e, int items, size_t cycles) {
    size_t worthwhile = items * cycles / TASK_CYCLES, threads = e->threads;
    if (worthwhile < 2 || threads == 1) return items > 0;
    /* Longer jobs are cut finer, so that a thread that is done can help a slow one. */
    size_t each = worthwhile / threads / 2, tasks = threads * (each < 1 ? 1 : each > 32 ? 32 : each);
    return min_int(items, (int)(worthwhile < tasks ? worthwhile : tasks));
}

static void *zeroed_lines(size_t bytes) {
    void *data = allocate_aligned(LINE, round_up(bytes, LINE));
    return data ? memset(data, 0, bytes) : NULL;
}

EXPORT tk_engine *tk_open(int tier, int threads) {
    tk_engine *e = zeroed_lines(sizeof *e);
    if (!e) return NULL;
    e->tier = tk_tiers[tier];
    e->pool = zeroed_lines(sizeof *e->pool + threads * sizeof *e->pool->workers);
    e->queues = zeroed_lines(threads * sizeof *e->queues);
    if (e->pool) monitor_open(&e->pool->sleep);
    if (e->pool && e->queues) {
        e->threads = 1; /* the caller */
        while (e->threads < threads && thread_start(&e->pool->workers[e->threads], work, e)) e->threads++;
    }
    if (e->threads == threads) return e;
    tk_close(e);
    return NULL;
}

EXPORT void tk_close(tk_engine *e) {
    atomic_store(&e->closing, 1);
    wake_sleepers(e);
    for (int i = 1; i < e->threads; i++) thread_join(e->pool->workers[i]);
    if (e->pool) monitor_close(&e->pool->sleep);
    free_aligned(e->pool);
    free_aligned(e->queues);
    free_aligned(e->shared.data);
    free_aligned(e->scratch.data);
    free_aligned(e);
}

enum { STREAM_BLOCK = 256 }; /* bytes */

typedef struct {
    const tk_tier *tier;
    const char *data;
} stream_job;

static void stream_blocks(const void *context, int first, int end, int thread) {
    const stream_job *j = context;
    j->tier->stream(j->data + (size_t)first * STREAM_BLOCK, (size_t)(end - first) * STREAM_BLOCK);
}

EXPORT void tk_stream(tk_engine *e, const void *data, size_t bytes) {
    tk_split(e, (int)(bytes / STREAM_BLOCK), e->threads, stream_blocks, &(stream_job){e->tier, data});
}
