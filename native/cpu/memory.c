/* The blocks that ops borrow. They only grow, so a step like an earlier one allocates nothing. */
#include "engine.h"

#include "system.h"

enum { PAGE = 4096 };

static int grow(tk_engine *e, tk_memory *memory, size_t bytes) {
    if (bytes <= memory->bytes) return 1;
    free_aligned(memory->data);
    bytes = round_up(bytes + bytes / 4, PAGE); /* the next step has one more key to attend to */
    memory->data = allocate_aligned(PAGE, bytes);
    memory->bytes = memory->data ? bytes : 0;
    if (!memory->data) atomic_store(&e->status, TK_NO_MEMORY);
    return memory->data != NULL;
}

void *tk_shared(tk_engine *e, size_t bytes) {
    if (!grow(e, &e->shared, bytes)) return NULL;
    ASAN_POISON_MEMORY_REGION(e->shared.data, e->shared.bytes);
    ASAN_UNPOISON_MEMORY_REGION(e->shared.data, bytes);
    return e->shared.data;
}

void *tk_copy_room(tk_engine *e, size_t bytes) { return grow(e, &e->copy, bytes) ? e->copy.data : NULL; }

void tk_free_copy_room(tk_engine *e) {
    release_mapped(e->copy.data, e->copy.bytes); /* or the allocator may keep its pages */
    free_aligned(e->copy.data);
    e->copy = (tk_memory){0};
}

/* The stride never shrinks: a thread keeps its own pages from op to op, and with them its cache lines. */
int tk_reserve_scratch(tk_engine *e, size_t bytes) {
    const size_t stride = round_up(bytes + GUARD, PAGE);
    if (stride <= e->scratch_stride) return 1;
    e->scratch_stride = grow(e, &e->scratch, stride * e->threads) ? stride : 0;
    return e->scratch_stride != 0;
}
