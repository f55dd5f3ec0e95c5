/* Latents: the floats that training updates, and that give a weight its codes and scales. */
#include "engine.h"

enum { SPAN = 256 }; /* inputs that are encoded at a time */

/* `count` latents from element `first` on, as f32. Those in bf16 are widened into `room`, which holds SPAN. */
static const float *latents_at(const tk_matrix *m, size_t first, int count, float *room) {
    if (m->format == TK_F32) return (const float *)m->data + first;
    for (int i = 0; i < count; i++) room[i] = float_at(m->data, first + i, TK_BF16);
    return room;
}

/* Packs quads, with a byte for each code, into a panel's word. */
static inline uint32_t word_of(const uint32_t *quads, int bits) {
    if (bits == 2) return quads[0] | quads[1] << 2 | quads[2] << 4 | quads[3] << 6;
    return bits == 4 ? quads[0] | quads[1] << 4 : quads[0];
}

int tk_pack_latents(const tk_tier *tier, const tk_matrix *m, const tk_panels *to, int panel) {
    const int bits = format_bits(to->format), quads_per_word = 8 / bits;
    const uint32_t lowest_bits = UINT32_MAX / ((1u << bits) - 1); /* of each code */
    int changed = 0;
    float room[SPAN];
    for (int row = panel * PANEL; row < min_int((panel + 1) * PANEL, m->rows); row++) {
        uint32_t *word = (uint32_t *)((char *)to->lines + panel * tk_panel_bytes(to)) + row % PANEL;
        for (int k = 0, count; k < m->cols; k += count) {
            uint32_t quads[SPAN / 4] = {0};
            count = min_int(min_int(SPAN, m->cols - k), m->group - k % m->group);
            const float *latents = latents_at(m, (size_t)row * m->cols + k, count, room);
            tier->encode((uint8_t *)quads, latents, count, tk_scale_at(m, row, k / m->group), to->format);
            if (is_split(to->format)) {
                for (int i = 0; i < count; i += 4)
                    changed += replace_split_quad(word, LINE, k + i, to->format, quads[i / 4]);
                continue;
            }
            for (const uint32_t *q = quads; q < quads + ceil_div(count, 4); q += quads_per_word, word += PANEL) {
                uint32_t packed = word_of(q, bits), differ = packed ^ *word;
                if (!differ) continue;
                for (int shift = 1; shift < bits; shift *= 2) differ |= differ >> shift;
                changed += __builtin_popcount(differ & lowest_bits);
                *word = packed;
            }
        }
    }
    return changed;
}

typedef struct {
    const tk_call *call;
    int groups;
    float *means; /* (rows, groups), where all rows share their scales; else NULL */
    _Atomic int64_t *changed;
} job;

static void set_scale(const tk_matrix *m, size_t index, float mean) {
    set_float(m->scales, index, m->scale_format, m->divide ? 1 / fmaxf(mean, 1e-5f) : mean);
}

static float mean_magnitude(const tk_tier *tier, const tk_matrix *m, size_t first, int count) {
    float room[SPAN], sum = 0;
    for (int done = 0, n; done < count; done += n) {
        n = m->format == TK_F32 ? count : min_int(SPAN, count - done);
        sum += tier->magnitude(latents_at(m, first + done, n, room), n, 0);
    }
    return sum / count;
}

static void measure_panels(const void *context, int first, int end, int thread) {
    const job *j = context;
    const tk_matrix *m = j->call->op->matrix;
    for (size_t row = first * PANEL; row < (size_t)min_int(end * PANEL, m->rows); row++) {
        for (int group = 0, k = 0; group < j->groups; group++, k += m->group) {
            float mean = mean_magnitude(j->call->engine->tier, m, row * m->cols + k, min_int(m->group, m->cols - k));
            if (j->means) j->means[row * j->groups + group] = mean;
            else set_scale(m, row * j->groups + group, mean);
        }
    }
}

static void repack_panels(const void *context, int first, int end, int thread) {
    const job *j = context;
    const tk_matrix *m = j->call->op->matrix;
    const tk_panels *to = j->call->op->targets[0].panels;
    int64_t changed = 0;
    for (int panel = first; panel < end; panel++) {
        if (m->code_format == TK_TRITS && !j->means) measure_panels(j, panel, panel + 1, thread);
        tk_pack_scales(m, to, panel);
        changed += tk_pack_latents(j->call->engine->tier, m, to, panel);
    }
    atomic_fetch_add(j->changed, changed);
}

/* A ternary weight's scales follow its latents; those of wider codes stay. */
void tk_requantize(const tk_call *call) {
    const tk_matrix *m = call->op->matrix;
    const int panels = ceil_div(m->rows, PANEL), panel_cycles = m->cols * PANEL;
    _Atomic int64_t changed = 0;
    job j = {.call = call, .groups = ceil_div(m->cols, m->group), .changed = &changed};
    if (m->code_format == TK_TRITS && m->scale_rows < m->rows) {
        if (!(j.means = tk_shared(call->engine, (size_t)m->rows * j.groups * sizeof(float)))) return;
        tk_share_out(call->engine, panels, panel_cycles, measure_panels, &j);
        for (int group = 0; group < j.groups; group++) {
            double sum = 0;
            for (size_t row = 0; row < (size_t)m->rows; row++) sum += j.means[row * j.groups + group];
            set_scale(m, group, (float)(sum / m->rows));
        }
    }
    tk_share_out(call->engine, panels, panel_cycles, repack_panels, &j);
    *call->op->scalar = (float)changed;
}

static void scale_rows(const void *context, int first, int end, int thread) {
    const tk_op *op = context;
    const tk_matrix *m = op->matrix;
    for (int row = first; row < end; row++) {
        float *gradient = op->gradient + (size_t)row * m->cols;
        for (int k = 0; k < m->cols; k += m->group) {
            const float scale = fabsf(tk_scale_at(m, row, k / m->group));
            for (int i = k, stop = min_int(k + m->group, m->cols); i < stop; i++) gradient[i] *= scale;
        }
    }
}

void tk_scale_gradient(const tk_call *call) {
    tk_share_out(call->engine, call->op->matrix->rows, call->op->matrix->cols, scale_rows, call->op);
}
