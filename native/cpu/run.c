/* Replays a program. */
#include "engine.h"

#include "system.h"

static tk_driver *const drivers[] = {
    [TK_ATTEND] = tk_attend,
    [TK_ATTEND_GRADIENT] = tk_attend_gradient,
    [TK_CAUSAL_CONV] = tk_causal_conv,
    [TK_CAUSAL_CONV_TRANSPOSED] = tk_causal_conv,
    [TK_CAUSAL_CONV_GRADIENT] = tk_causal_conv,
    [TK_DELTA_RULE] = tk_delta_rule,
    [TK_DELTA_RULE_GRADIENT] = tk_delta_rule_gradient,
    [TK_EXPERTS] = tk_expert_products,
    [TK_EXPERTS_TRANSPOSED] = tk_expert_products,
    [TK_EXPERTS_GRADIENT] = tk_expert_products,
    [TK_MATMUL_DENSE] = tk_matmul_dense,
    [TK_MATMUL_INT8] = tk_matmul_int8,
    [TK_MATMUL_FLOAT] = tk_matmul_float,
    [TK_MATMUL_SCREENED] = tk_matmul_screened,
    [TK_CONV] = tk_convolve,
    [TK_CONV_TRANSPOSED] = tk_convolve,
    [TK_CONV_GRADIENT] = tk_convolve,
    [TK_POOL] = tk_pool_images,
    [TK_POOL_GRADIENT] = tk_pool_images,
    [TK_MATMUL_TRANSPOSED] = tk_matmul_transposed,
    [TK_MATMUL_GRADIENT] = tk_matmul_gradient,
    [TK_RESCORE] = tk_rescore,
    [TK_SUM_ROWS] = tk_sum_rows,
    [TK_GATHER_GRADIENT] = tk_sum_rows,
    [TK_SCALE_GRADIENT] = tk_scale_gradient,
    [TK_SUM_SQUARES] = tk_sum_squares,
    [TK_UPDATE] = tk_apply_update,
    [TK_REQUANTIZE] = tk_requantize,
    [TK_MERGE] = tk_merge,
};

static void run_whole_op(const tk_call *call) {
    tk_order_weights(call);
    if (tk_ok(call->engine)) drivers[call->op->kind](call);
}

/* Calls a driver and, if the step is profiled, charges its time to the op of that number. */
static void drive(tk_driver *driver, const tk_call *call, ptrdiff_t number) {
    tk_cost *cost = call->engine->cost = call->step->costs ? call->step->costs + number : NULL;
    const int64_t start = cost ? nanoseconds() : 0;
    driver(call);
    if (cost) cost->nanoseconds += nanoseconds() - start;
    call->engine->cost = NULL;
}

/* Row ops are deferred, and run together: in one pass, or in the pass that rounds a product's inputs. */
static void run_ops(tk_engine *engine, const tk_op *program, const tk_op *op, const tk_op *end, const tk_step *step,
                    int rows) {
    while (op < end && tk_ok(engine)) {
        int pending = 0;
        for (; op < end && op->kind < TK_ATTEND; op++, pending++)
            if (op->kind == TK_GATHER && !tk_reserve_scratch(engine, op->matrix->row_bytes)) return;
        tk_call call = {engine, op, step, rows, pending};
        if (pending && (op == end || op->kind != TK_MATMUL_INT8)) drive(tk_run_pending, &call, op - 1 - program);
        if (op == end || !tk_ok(engine)) return;
        drive(run_whole_op, &call, op - program);
        op++;
    }
}

/* The program alternates between runs of ops on every token, and on the output rows a chunk at a time. */
EXPORT int tk_run(tk_engine *engine, const tk_op *ops, int count, const tk_step *step) {
    atomic_store(&engine->status, TK_OK);
    for (const tk_op *op = ops, *end = ops; op < ops + count; op = end) {
        while (end < ops + count && end->selected == op->selected) end++;
        if (!op->selected) {
            run_ops(engine, ops, op, end, step, step->tokens);
            continue;
        }
        tk_step part = *step;
        for (int left = step->outputs; left; left -= part.outputs, part.rows += part.outputs) {
            part.outputs = step->chunk ? min_int(step->chunk, left) : left;
            run_ops(engine, ops, op, end, &part, part.outputs);
        }
    }
    tk_free_copy_room(engine);
    return atomic_load(&engine->status);
}
