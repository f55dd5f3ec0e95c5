/* Convolution and pooling. im2col lays each window's pixels side by side, which makes a convolution a product
 * with a row for each position; col2im adds such rows back into images. */
#include "engine.h"

enum { PATCH_VALUES = 1 << 18 }; /* unfolded at a time, so that the product finds them in cache */
enum { DOWN, ACROSS };           /* the sides of a kernel, a stride or a padding */

static size_t image_size(const tk_window *w) { return (size_t)w->height * w->width * w->channels; }
static int kernel_area(const tk_window *w) { return w->kernel[DOWN] * w->kernel[ACROSS]; }
static int patch_size(const tk_window *w) { return kernel_area(w) * w->channels; }

/* ---- Convolution ---- */

typedef struct {
    const tk_window *w;
    const float *from;
    float *to;
} move_job;

/* The part of a row of the window at position `x` that lies inside the image, in floats. */
typedef struct {
    int in_image, in_patch, count;
} overlap;

static overlap overlap_at(const tk_window *w, int x) {
    const int left = x * w->stride[ACROSS] - w->padding[ACROSS];
    const int first = max_int(left, 0), end = min_int(left + w->kernel[ACROSS], w->width);
    return (overlap){first * w->channels, (first - left) * w->channels, (end - first) * w->channels};
}

/* im2col. A line is one row of positions of one image. */
static void unfold_lines(const void *context, int first, int end, int thread) {
    const move_job *j = context;
    const tk_window *w = j->w;
    const size_t patch = patch_size(w), run = w->kernel[ACROSS] * w->channels, pixels = (size_t)w->width * w->channels;
    for (int line = first; line < end; line++) {
        const int top = line % w->down * w->stride[DOWN] - w->padding[DOWN];
        const float *image = j->from + line / w->down * image_size(w);
        float *patches = j->to + line * patch * w->across;
        if (w->padding[DOWN] || w->padding[ACROSS]) zero_floats(patches, patch * w->across);
        for (int x = 0; x < w->across; x++, patches += patch) {
            const overlap o = overlap_at(w, x);
            for (int y = max_int(top, 0); y < min_int(top + w->kernel[DOWN], w->height); y++)
                copy_floats(patches + (y - top) * run + o.in_patch, image + y * pixels + o.in_image, o.count);
        }
    }
}

/* col2im. A line is a row of pixels, which sums the windows that cover it, so no two threads add to one value. */
static void fold_lines(const void *context, int first, int end, int thread) {
    const move_job *j = context;
    const tk_window *w = j->w;
    const size_t patch = patch_size(w), run = w->kernel[ACROSS] * w->channels, pixels = (size_t)w->width * w->channels;
    for (int line = first; line < end; line++) {
        const int image = line / w->height, padded = line % w->height + w->padding[DOWN];
        float *restrict row = zero_floats(j->to + line * pixels, pixels);
        for (int y = min_int(padded / w->stride[DOWN], w->down - 1); y >= 0; y--) {
            const int kernel_row = padded - y * w->stride[DOWN];
            if (kernel_row >= w->kernel[DOWN]) break;
            const float *restrict patches = j->from + (image * w->down + y) * patch * w->across + kernel_row * run;
            for (int x = 0; x < w->across; x++, patches += patch) {
                const overlap o = overlap_at(w, x);
                for (int k = 0; k < o.count; k++) row[o.in_image + k] += patches[o.in_patch + k];
            }
        }
    }
}

static void move(tk_engine *engine, tk_range_task *task, move_job j, int images, int lines_each) {
    const size_t values = (size_t)images * j.w->down * j.w->across * patch_size(j.w);
    const int lines = images * lines_each;
    tk_split(engine, lines, values < (size_t)j.w->serial_below ? 1 : min_int(lines, 4 * engine->threads), task, &j);
}

static void im2col(tk_engine *engine, const tk_window *w, float *patches, const float *pixels, int images) {
    move(engine, unfold_lines, (move_job){w, pixels, patches}, images, w->down);
}

static void col2im(tk_engine *engine, const tk_window *w, float *pixels, const float *patches, int images) {
    move(engine, fold_lines, (move_job){w, patches, pixels}, images, w->height);
}

/* A convolution or one of its gradients, some images at a time. */
void tk_convolve(const tk_call *call) {
    tk_engine *engine = call->engine;
    const tk_op *op = call->op;
    const tk_window *w = op->window;
    const int positions = w->down * w->across, patch = patch_size(w);
    const int filters = (op->kind == TK_CONV ? op->width : op->in_width) / positions;
    const int most = min_int(call->rows, max_int(1, PATCH_VALUES / (positions * patch)));
    float *patches = tk_shared(engine, (size_t)most * positions * patch * sizeof(float));
    for (int first = 0; first < call->rows && tk_ok(engine); first += most) {
        const int images = min_int(most, call->rows - first), rows = images * positions;
        const float *x = tk_input(call, 0) + (size_t)first * op->in_width;
        float *y = tk_output(call) + (size_t)first * op->width;
        if (op->kind == TK_CONV) {
            im2col(engine, w, patches, x, images);
            const tk_product p = {rows, filters, patch, .c = y, .a = patches, .bias = op->bias, .b_transposed = 1};
            tk_gemm_by_weight(engine, op, p);
        } else if (op->kind == TK_CONV_TRANSPOSED) {
            tk_gemm_by_weight(engine, op, (tk_product){rows, patch, filters, .c = patches, .a = x});
            col2im(engine, w, y, patches, images);
        } else {
            im2col(engine, w, patches, tk_input(call, 1) + first * image_size(w), images);
            tk_product p = {filters, patch, rows, .c = op->gradient, .a = x, .b = patches};
            p.a_transposed = p.accumulate = 1;
            tk_gemm(engine, &p);
        }
    }
}

/* ---- Pooling ---- */

/* Where the window at a position begins in its image. */
static size_t corner_at(const tk_window *w, int position) {
    const size_t y = position / w->across * w->stride[DOWN], x = position % w->across * w->stride[ACROSS];
    return (y * w->width + x) * w->channels;
}

/* Where pixel `k` of a window is, from its corner. Windows are read row by row. */
static size_t pixel_at(const tk_window *w, int k) {
    return ((size_t)(k / w->kernel[ACROSS]) * w->width + k % w->kernel[ACROSS]) * w->channels;
}

static void pool(const tk_window *w, int largest, float *restrict y, const float *restrict corner) {
    const int area = kernel_area(w);
    copy_floats(y, corner, w->channels);
    for (int k = 1; k < area; k++) {
        const float *x = corner + pixel_at(w, k);
        for (int c = 0; c < w->channels; c++) y[c] = !largest ? y[c] + x[c] : x[c] > y[c] ? x[c] : y[c];
    }
    for (int c = 0; c < w->channels && !largest; c++) y[c] /= area;
}

/* `left` is scratch for a pixel: the maxima that have not been met yet, and NaN for the others. */
static void pool_gradient(const tk_window *w, int largest, float *restrict dx, const float *corner, const float *dy,
                          float *restrict left) {
    const int area = kernel_area(w);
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

static void pool_images(const void *context, int first, int end, int thread) {
    const tk_call *call = context;
    const tk_op *op = call->op;
    const tk_window *w = op->window;
    float *left = tk_scratch(call->engine, thread, w->channels * sizeof(float));
    for (size_t image = first; image < (size_t)end; image++) {
        const float *x = tk_input(call, 0) + image * op->in_width;
        const float *dy = op->kind == TK_POOL_GRADIENT ? tk_input(call, 1) + image * op->other_width : NULL;
        float *y = tk_output(call) + image * op->width;
        if (dy) zero_floats(y, op->width);
        for (int position = 0; position < w->down * w->across; position++) {
            const size_t corner = corner_at(w, position), at = (size_t)position * w->channels;
            if (dy) pool_gradient(w, op->largest, y + corner, x + corner, dy + at, left);
            else pool(w, op->largest, y + at, x + corner);
        }
    }
}

void tk_pool_images(const tk_call *call) {
    const tk_window *w = call->op->window;
    if (tk_reserve_scratch(call->engine, w->channels * sizeof(float)))
        tk_share_out(call->engine, call->rows, (size_t)w->down * w->across * patch_size(w), pool_images, call);
}
