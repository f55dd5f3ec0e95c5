/* The thread pool and scratch memory. */
#include "engine.h"

#include "system.h"

struct tk_pool {
    monitor sleep;
    thread_handle workers[];
};

enum {
    /* Longer than the gap between two decode steps, after which an idle worker sleeps. */
    SPIN_NANOSECONDS = 2000000,
    /* Work that repays handing it to another core and fetching its result back. */
    TASK_CYCLES = 6000,
};

static void relax(unsigned spins) {
    if (spins % 256 == 0) yield_core(); /* the thread we wait for may need this core */
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int is_empty(uint64_t range) { return (uint32_t)range >= range >> 32; }

/* The owner takes tasks from the front, and helpers from the back. Returns how many ran. */
static int take_tasks(tk_queue *queue, int own, int thread) {
    int done = 0;
    for (uint64_t range = atomic_load(&queue->range); !is_empty(range);) {
        if (!atomic_compare_exchange_weak(&queue->range, &range, own ? range + 1 : range - (UINT64_C(1) << 32))) continue;
        queue->task(queue->context, own ? (int)(uint32_t)range : (int)(range >> 32) - 1, thread);
        range = atomic_load(&queue->range);
        done++;
    }
    return done;
}

static void drain(tk_engine *e, int thread) {
    for (int i = 0; i < e->threads; i++) {
        int done = take_tasks(&e->queues[(thread + i) % e->threads], i == 0, thread);
        if (done && atomic_fetch_sub(&e->unfinished, done) == done) return;
    }
}

static int wanted(tk_engine *e, int thread) { return !is_empty(atomic_load(&e->queues[thread].range)) || atomic_load(&e->closing); }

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

/* The caller waits for tasks, not for threads: a worker that was descheduled delays nothing. */
void tk_parallel(tk_engine *e, int tasks, tk_task *task, const void *context) {
    if (tasks <= 1 || e->threads == 1) {
        for (int i = 0; i < tasks; i++) task(context, i, 0);
        return;
    }
    atomic_store(&e->unfinished, tasks);
    for (int thread = e->threads - 1, end = tasks; thread >= 0; thread--) {
        int first = tasks - tk_share(tasks, e->threads - thread, e->threads);
        if (first == end) continue;
        e->queues[thread].task = task;
        e->queues[thread].context = context;
        atomic_store(&e->queues[thread].range, (uint64_t)end << 32 | (uint32_t)first);
        end = first;
    }
    wake_sleepers(e);
    drain(e, 0);
    for (unsigned spins = 1; atomic_load(&e->unfinished); spins++) relax(spins);
}

int tk_task_count(const tk_engine *e, int items, size_t cycles) {
    size_t worthwhile = items * cycles / TASK_CYCLES, threads = e->threads;
    if (worthwhile < 2 || threads == 1) return items > 0;
    /* Longer jobs are cut finer, so that a thread that is done can help a slow one. */
    size_t each = worthwhile / threads / 2, tasks = threads * (each < 1 ? 1 : each > 32 ? 32 : each);
    return min_int(items, (int)(worthwhile < tasks ? worthwhile : tasks));
}

static int grow(tk_memory *memory, size_t bytes) {
    if (bytes <= memory->bytes) return 1;
    free_aligned(memory->data);
    bytes = round_up(bytes + bytes / 4, 4096);
    memory->data = allocate_aligned(4096, bytes);
    memory->bytes = memory->data ? bytes : 0;
    return memory->data != NULL;
}

int tk_reserve(tk_engine *e, size_t shared, size_t per_thread) {
    /* A thread keeps its own pages from op to op, and with them its cache lines. */
    if (per_thread > e->thread_stride) e->thread_stride = round_up(per_thread, 4096);
    if (grow(&e->shared, shared) && grow(&e->per_thread, e->thread_stride * e->threads)) return 1;
    e->thread_stride = 0;
    atomic_store(&e->status, TK_NO_MEMORY);
    return 0;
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
    e->threads = e->pool && e->queues;
    while (e->threads && e->threads < threads && thread_start(&e->pool->workers[e->threads], work, e)) e->threads++;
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
    free_aligned(e->per_thread.data);
    free_aligned(e);
}

typedef struct {
    const tk_engine *engine;
    const char *data;
    size_t bytes;
} stream_job;

static void stream_task(const void *context, int task, int thread) {
    const stream_job *job = context;
    size_t blocks = job->bytes / 256, parts = job->engine->threads;
    size_t first = blocks * task / parts, end = blocks * (task + 1) / parts;
    (void)thread;
    job->engine->tier->stream(job->data + first * 256, (end - first) * 256);
}

EXPORT void tk_stream(tk_engine *e, const void *data, size_t bytes) {
    tk_parallel(e, e->threads, stream_task, &(stream_job){e, data, bytes});
}
