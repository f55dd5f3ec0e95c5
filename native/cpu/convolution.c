/* Convolution and pooling. im2col lays each window's pixels side by side, which makes a convolution a product
 * with a row for each position; col2im adds such rows back into images. */
#include "engine.h"

enum { PATCH_VALUES = 1 << 18 }; /* unfolded at a time, so that the product finds them in cache */

typedef struct {
    const tk_window *w;
    const float *from;
    float *to;
    int lines, tasks; /* a line is one row of pixels, or of positions, of one image */
} job;

static size_t image_size(const tk_window *w) { return (size_t)w->height * w->width * w->channels; }
static int patch_size(const tk_window *w) { return w->kernel[0] * w->kernel[1] * w->channels; }

/* The part of a row of the window at position `x` that lies inside the image, in floats. */
typedef struct {
    int in_image, in_patch, count;
} overlap;

static overlap overlap_at(const tk_window *w, int x) {
    const int left = x * w->stride[1] - w->padding[1], first = max_int(left, 0), end = min_int(left + w->kernel[1], w->width);
    return (overlap){first * w->channels, (first - left) * w->channels, (end - first) * w->channels};
}

static void im2col_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_window *w = j->w;
    const size_t patch = patch_size(w), run = w->kernel[1] * w->channels;
    (void)thread;
    for (int line = tk_share(j->lines, task, j->tasks); line < tk_share(j->lines, task + 1, j->tasks); line++) {
        const int top = line % w->down * w->stride[0] - w->padding[0];
        const float *image = j->from + line / w->down * image_size(w);
        float *patches = j->to + line * patch * w->across;
        if (w->padding[0] || w->padding[1]) memset(patches, 0, patch * w->across * sizeof(float));
        for (int x = 0; x < w->across; x++, patches += patch) {
            const overlap o = overlap_at(w, x);
            for (int y = max_int(top, 0); y < min_int(top + w->kernel[0], w->height); y++)
                memcpy(patches + (y - top) * run + o.in_patch, image + (size_t)y * w->width * w->channels + o.in_image, o.count * sizeof(float));
        }
    }
}

/* Each row of pixels collects from the windows that cover it, so no two threads add to one value. */
static void col2im_task(const void *context, int task, int thread) {
    const job *j = context;
    const tk_window *w = j->w;
    const size_t patch = patch_size(w), run = w->kernel[1] * w->channels, pixels = (size_t)w->width * w->channels;
    (void)thread;
    for (int line = tk_share(j->lines, task, j->tasks); line < tk_share(j->lines, task + 1, j->tasks); line++) {
        const int padded = line % w->height + w->padding[0];
        float *restrict row = memset(j->to + line * pixels, 0, pixels * sizeof(float));
        for (int y = min_int(padded / w->stride[0], w->down - 1), i; y >= 0 && (i = padded - y * w->stride[0]) < w->kernel[0]; y--) {
            const float *restrict patches = j->from + (size_t)(line / w->height * w->down + y) * w->across * patch + i * run;
            for (int x = 0; x < w->across; x++, patches += patch) {
                const overlap o = overlap_at(w, x);
                for (int k = 0; k < o.count; k++) row[o.in_image + k] += patches[o.in_patch + k];
            }
        }
    }
}

static void move(tk_engine *engine, tk_task *task, job j, size_t values) {
    j.tasks = values < (size_t)j.w->serial_below ? 1 : min_int(j.lines, 4 * engine->threads);
    tk_parallel(engine, j.tasks, task, &j);
}

/* All three products of a convolution, a run of images at a time. */
void tk_convolve(const tk_call *call) {
    tk_engine *engine = call->engine;
    const tk_op *op = call->op;
    const tk_window *w = op->window;
    const int positions = w->down * w->across, patch = patch_size(w), most = max_int(1, PATCH_VALUES / (positions * patch));
    const int outputs = (op->kind == TK_CONV ? op->width : op->in_width) / positions;
    if (!tk_reserve(engine, (size_t)min_int(most, call->rows) * positions * patch * sizeof(float), 0)) return;
    float *patches = (float *)engine->shared.data;
    for (int first = 0; first < call->rows && atomic_load(&engine->status) == TK_OK; first += most) {
        const int images = min_int(most, call->rows - first), rows = images * positions;
        const size_t values = (size_t)rows * patch;
        const float *x = tk_buffer(call, op->in[0]) + (size_t)first * op->in_width;
        float *y = tk_buffer(call, op->out) + (size_t)first * op->width;
        tk_product p = {.rows = rows, .panels = op->targets[0].panels};
        if (op->matrix) p.b = op->matrix->data, p.b_format = op->matrix->format;
        if (op->kind == TK_CONV) {
            move(engine, im2col_task, (job){w, x, patches, images * w->down, 0}, values);
            p.cols = outputs, p.depth = patch, p.c = y, p.a = patches, p.bias = op->vectors[0], p.b_transposed = 1;
            tk_gemm(engine, &p);
        } else if (op->kind == TK_CONV_TRANSPOSED) {
            p.cols = patch, p.depth = outputs, p.c = patches, p.a = x;
            tk_gemm(engine, &p);
            move(engine, col2im_task, (job){w, patches, y, images * w->height, 0}, values);
        } else {
            const float *inputs = tk_buffer(call, op->in[1]) + first * image_size(w);
            move(engine, im2col_task, (job){w, inputs, patches, images * w->down, 0}, values);
            tk_gemm(engine, &(tk_product){outputs, patch, rows, op->state, x, .b = patches, .a_transposed = 1, .accumulate = 1});
        }
    }
}

/* Where value `k` of a window is, from its corner. Windows are read row by row. */
static size_t pixel_at(const tk_window *w, int k) { return ((size_t)(k / w->kernel[1]) * w->width + k % w->kernel[1]) * w->channels; }

static void pool(const tk_window *w, int largest, float *restrict y, const float *restrict corner) {
    const int area = w->kernel[0] * w->kernel[1];
    memcpy(y, corner, w->channels * sizeof(float));
    for (int k = 1; k < area; k++) {
        const float *x = corner + pixel_at(w, k);
        for (int c = 0; c < w->channels; c++) y[c] = !largest ? y[c] + x[c] : x[c] > y[c] ? x[c] : y[c];
    }
    for (int c = 0; c < w->channels && !largest; c++) y[c] /= area;
}

/* `left` is scratch for a pixel: the maxima that have not been met yet, and NaN for the others. */
static void pool_gradient(const tk_window *w, int largest, float *restrict dx, const float *corner, const float *dy, float *restrict left) {
    const int area = w->kernel[0] * w->kernel[1];
    if (largest) pool(w, largest, left, corner);
    for (int k = 0; k < area; k++) {
        const size_t at = pixel_at(w, k);
        for (int c = 0; c < w->channels && !largest; c++) dx[at + c] += dy[c] / area;
        for (int c = 0; c < w->channels && largest; c++) {
            const int met = corner[at + c] == left[c];
            dx[at + c] += met ? dy[c] : 0;
            left[c] = met ? NAN : left[c];
        }
    }
}

typedef struct {
    const tk_call *call;
    int tasks;
} pool_job;

static void pool_task(const void *context, int task, int thread) {
    const pool_job *j = context;
    const tk_call *call = j->call;
    const tk_op *op = call->op;
    const tk_window *w = op->window;
    for (size_t image = tk_share(call->rows, task, j->tasks); image < (size_t)tk_share(call->rows, task + 1, j->tasks); image++) {
        const float *x = tk_buffer(call, op->in[0]) + image * op->in_width;
        float *y = tk_buffer(call, op->out) + image * op->width;
        if (op->kind == TK_POOL_GRADIENT) memset(y, 0, op->width * sizeof(float));
        for (int position = 0; position < w->down * w->across; position++) {
            const size_t corner = ((size_t)(position / w->across) * w->stride[0] * w->width + position % w->across * w->stride[1]) * w->channels;
            const size_t at = (size_t)position * w->channels;
            if (op->kind == TK_POOL) pool(w, op->mode, y + at, x + corner);
            else pool_gradient(w, op->mode, y + corner, x + corner, tk_buffer(call, op->in[1]) + image * op->other_width + at, tk_scratch(call->engine, thread));
        }
    }
}

void tk_pool_images(const tk_call *call) {
    const tk_window *w = call->op->window;
    pool_job j = {call, tk_task_count(call->engine, call->rows, (size_t)w->down * w->across * patch_size(w))};
    if (tk_reserve(call->engine, 0, w->channels * sizeof(float))) tk_parallel(call->engine, j.tasks, pool_task, &j);
}
