/* Threads, time and aligned memory, on Windows and on POSIX systems. A monitor is a lock with one condition. */
#ifndef TK_SYSTEM_H
#define TK_SYSTEM_H
#include <stdint.h>
#include <stdlib.h>

/* The kernels' tiles live on the stack, and a thread gets only 128 KiB from musl. */
enum { STACK_BYTES = 1 << 20 };

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

#define THREAD_RESULT DWORD WINAPI
typedef HANDLE thread_handle;
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE condition;
} monitor;

static inline int thread_start(thread_handle *thread, LPTHREAD_START_ROUTINE run, void *argument) {
    return (*thread = CreateThread(NULL, STACK_BYTES, run, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL)) != NULL;
}
static inline void thread_join(thread_handle thread) { WaitForSingleObject(thread, INFINITE), CloseHandle(thread); }
static inline void yield_core(void) { SwitchToThread(); }

static inline void monitor_open(monitor *m) { InitializeSRWLock(&m->lock), InitializeConditionVariable(&m->condition); }
static inline void monitor_close(monitor *m) { (void)m; }
static inline void monitor_enter(monitor *m) { AcquireSRWLockExclusive(&m->lock); }
static inline void monitor_leave(monitor *m) { ReleaseSRWLockExclusive(&m->lock); }
static inline void monitor_wait(monitor *m) { SleepConditionVariableSRW(&m->condition, &m->lock, INFINITE, 0); }
static inline void monitor_wake_all(monitor *m) { WakeAllConditionVariable(&m->condition); }

static inline int64_t nanoseconds(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&per_second);
    return (int64_t)(1e9 * ticks.QuadPart / per_second.QuadPart);
}

static inline void *allocate_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
static inline void free_aligned(void *data) { _aligned_free(data); }
static inline void release_mapped(const void *start, size_t bytes) {}
static inline void hold_off_forks(void) {}
static inline void allow_forks(void) {}

#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>

#define THREAD_RESULT void *
typedef pthread_t thread_handle;
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t condition;
} monitor;

static inline int thread_start(thread_handle *thread, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return 0;
    int failed =
        pthread_attr_setstacksize(&attributes, STACK_BYTES) || pthread_create(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return !failed;
}
static inline void thread_join(thread_handle thread) { pthread_join(thread, NULL); }
static inline void yield_core(void) { sched_yield(); }

static inline void monitor_open(monitor *m) {
    pthread_mutex_init(&m->lock, NULL), pthread_cond_init(&m->condition, NULL);
}
static inline void monitor_close(monitor *m) { pthread_mutex_destroy(&m->lock), pthread_cond_destroy(&m->condition); }
static inline void monitor_enter(monitor *m) { pthread_mutex_lock(&m->lock); }
static inline void monitor_leave(monitor *m) { pthread_mutex_unlock(&m->lock); }
static inline void monitor_wait(monitor *m) { pthread_cond_wait(&m->condition, &m->lock); }
static inline void monitor_wake_all(monitor *m) { pthread_cond_broadcast(&m->condition); }

static inline int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static inline void *allocate_aligned(size_t alignment, size_t bytes) { return aligned_alloc(alignment, bytes); }
static inline void free_aligned(void *data) { free(data); }

/* Drops the whole pages among some bytes from memory. A mapped file's come back if they are read again. */
static inline void release_mapped(const void *start, size_t bytes) {
    const uintptr_t page = 1 << 16; /* a multiple of every system's */
    const uintptr_t first = ((uintptr_t)start + page - 1) / page * page, end = ((uintptr_t)start + bytes) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}

/* Between hold_off_forks and allow_forks, a fork by another thread waits. */
static inline pthread_mutex_t *fork_lock(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    return &lock;
}
static inline void take_fork_lock(void) { pthread_mutex_lock(fork_lock()); }
static inline void allow_forks(void) { pthread_mutex_unlock(fork_lock()); }
static inline void watch_forks(void) { pthread_atfork(take_fork_lock, allow_forks, allow_forks); }
static inline void hold_off_forks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    take_fork_lock();
}
#endif

#endif
