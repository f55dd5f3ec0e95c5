/* Keeping each ternary matrix in the order that suits the work.
 *
 * A lone token waits for memory, and gains by every order that lets it read less. Several tokens wait for arithmetic,
 * and gain only by skipping columns, on some tiers. All other kernels want panels. So a matrix is reordered in place as
 * the work changes, and is never held twice. The sums are the same in every order. */
#include "engine.h"

#include "system.h"

enum {
    PAYS_FROM = 24,      /* tokens that win back the time of reordering there and back */
    MOST_PATIENCE = 256, /* tokens */
};

typedef struct {
    const tk_tier *tier;
    const tk_panels *w;
    char *copy;
    int order, back;
} reordering;

static void copy_panels(const void *context, int first, int end, int thread) {
    const reordering *r = context;
    const char *from = tk_panel_lines(r->w, first);
    memcpy(r->copy + (from - (const char *)r->w->lines), from, tk_panel_lines(r->w, end) - from);
}

static void reorder_part(const void *context, int first, int end, int thread) {
    const reordering *r = context;
    r->tier->reorder[r->order](r->w, r->copy, first, end, r->back);
}

/* From panels to another order, or back. */
static void reorder(tk_engine *engine, tk_panels *w, int order) {
    const int back = order == TK_BY_PANEL, panels = ceil_div(w->rows, PANEL);
    const size_t bytes = panels * tk_panel_bytes(w);
    const reordering r = {engine->tier, w, tk_copy_room(engine, bytes), back ? w->order : order, back};
    const int items = r.order == TK_BY_COLUMN ? w->depth / 16 : panels;
    if (!r.copy) return;
    tk_share_out(engine, panels, tk_panel_bytes(w) / 4, copy_panels, &r);
    hold_off_forks(); /* a child would keep the matrix half written */
    tk_share_out(engine, items, bytes / items / 4, reorder_part, &r);
    w->order = order;
    allow_forks();
}

/* Work that keeps changing, as under speculation, would spend its time reordering. So each change that did not pay
 * makes the matrix wait longer before the next. */
static void order_weight(tk_engine *engine, tk_panels *w, int wanted, int tokens) {
    if (w->order != TK_BY_PANEL && w->order != wanted) {
        const int paid = w->streak - w->patience >= PAYS_FROM;
        w->patience = paid ? 0 : min_int(2 * w->patience + PAYS_FROM / 2, MOST_PATIENCE);
        reorder(engine, w, TK_BY_PANEL);
    }
    w->streak = wanted == TK_BY_PANEL ? 0 : min_int(w->streak + tokens, MOST_PATIENCE + PAYS_FROM);
    if (w->order == TK_BY_PANEL && w->streak > w->patience) reorder(engine, w, wanted);
}

void tk_order_weights(const tk_call *call) {
    const tk_tier *tier = call->engine->tier;
    const int is_lone = call->step->tokens == 1;
    for (int i = 0; i < call->op->target_count; i++) {
        const tk_target *target = &call->op->targets[i];
        const int order = target->best_order;
        const int suits = tier->reorder[order] && (is_lone || (order == TK_BY_COLUMN && tier->skips_in_batches));
        order_weight(call->engine, target->panels, suits ? order : TK_BY_PANEL, call->rows);
    }
}
