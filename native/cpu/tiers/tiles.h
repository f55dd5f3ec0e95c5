/* `dot` on the tile unit, two panels by up to 32 tokens at a time.
 *
 * A plane of a panel's line is already in the order of a line of a tile. So the vector unit only spreads the weights to
 * signed bytes, a little ahead of the tile unit. A step multiplies `step` inputs: 64 fill a tile, and 32 a segment of
 * the others. Registers 0 to 3 hold the sums, 4 and 5 the upper and lower 16 tokens, and 6 and 7 the panels. */
#include "x86_amx.h"

enum {
    TILE_TOKENS = 32,
    TILES_FROM = 3, /* fewest tokens worth spreading weights for */
    LEAD = 2,       /* steps by which that is ahead: a tile cannot load from stores that are still under way */
    RING = 4,       /* steps of spread weights, which stay in L1 */
};

INLINE vi signed_plane(vu line, const int plane, const int format) {
    /* The weights that a nibble stands for: its low trit, its high trit, and itself as `i4`. */
    static const int8_t weights[3][16] = {
        {-1, 0, 1, 2, -1, 0, 1, 2, -1, 0, 1, 2, -1, 0, 1, 2},
        {-1, -1, -1, -1, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2},
        {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7},
    };
    if (format == TK_I8) return (vi)line;
    const __m128i table = _mm_loadu_si128((const void *)weights[format == TK_I4 ? 2 : plane % 2]);
    const vu nibbles = line >> (plane * format_bits(format) / 4 * 4) & 0x0f0f0f0f;
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)nibbles);
}

/* Spreads a step of two panels, `apart` bytes apart. */
INLINE void spread(vi to[2][16], const char *lines, size_t apart, const int format, const int step) {
    const int quads = 8 / format_bits(format), count = step * format_bits(format) / 32;
    unrolled_for (int p = 0; p < 2; p++) {
        unrolled_for (int i = 0; i < count; i++) {
            const char *from = lines + p * apart + i * LINE;
            const vu line = (vu)load(from);
            prefetch(from, AHEAD / 2);
            prefetch_far(from, 2 * apart); /* the next two panels */
            unrolled_for (int plane = 0; plane < quads; plane++)
                if (!is_split(format)) to[p][i * quads + plane] = signed_plane(line, plane, format);
        }
        if (!is_split(format)) continue;
        /* A step is one bundle. Adding 128 less the offset carries into no other byte. */
        unrolled_for (int quad = 0; quad < 8; quad++) {
            const vu codes = (vu)split_codes(lines + p * apart, quad / 4 * 16, quad % 4, format);
            to[p][quad] = (vi)((codes + (128 - code_offset(format)) * 0x01010101u) ^ 0x80808080u);
        }
    }
}

/* The lower registers have no shape for 16 tokens or fewer, and must then be left alone. */
INLINE void clear_sums(int tokens) {
    tile_zero(0);
    tile_zero(1);
    if (tokens <= 16) return;
    tile_zero(2);
    tile_zero(3);
}

INLINE void add_step(const int8_t *codes, size_t depth, vi weights[2][16], int tokens) {
    tile_load(4, codes, depth);
    tile_load(6, weights[0], LINE);
    tile_dot(0, 4, 6);
    tile_load(7, weights[1], LINE);
    tile_dot(1, 4, 7);
    if (tokens <= 16) return;
    tile_load(5, codes + 16 * depth, depth);
    tile_dot(2, 5, 6);
    tile_dot(3, 5, 7);
}

INLINE void store_sums(vi sums[TILE_TOKENS][2], int tokens) {
    tile_store(0, &sums[0][0], sizeof *sums);
    tile_store(1, &sums[0][1], sizeof *sums);
    if (tokens <= 16) return;
    tile_store(2, &sums[16][0], sizeof *sums);
    tile_store(3, &sums[16][1], sizeof *sums);
}

/* Scales and adds the segments as `dot_block` does, so the bits are the same. */
INLINE void tile_block(const tk_panels *w, const tk_rounded *x, const tk_tile *tile, int row, int token, int tokens,
                       const int format, const int step) {
    const int panels = tile->end_row - row > PANEL ? 2 : 1; /* a lone one is multiplied twice */
    const int segments = x->segments, steps = x->depth / step;
    const size_t apart = (panels - 1) * tk_panel_bytes(w), step_bytes = step * format_bits(format) * PANEL / 8;
    const char *lines = (const char *)w->lines + row / PANEL * tk_panel_bytes(w);
    const char *scales[2] = {tk_panel_scales(w, row / PANEL, 0), tk_panel_scales(w, row / PANEL + panels - 1, 0)};
    const int8_t *codes = x->codes + (size_t)token * x->depth;
    const float *input_scale = x->scales + (size_t)token * segments;
    float *out = tile->y + (size_t)token * w->rows + row;

    vi ring[RING][2][16], sums[TILE_TOKENS][2];
    vf y[TILE_TOKENS][2];
    for (int t = 0; t < tokens; t++) y[t][0] = y[t][1] = (vf){0};
    for (int s = 0; s < min_int(LEAD, steps); s++) spread(ring[s], lines + s * step_bytes, apart, format, step);

    for (int s = 0; s < steps; input_scale++) {
        const size_t group_at = (size_t)(s * step / w->group) * PANEL * format_bits(w->scale_format) / 8;
        clear_sums(tokens);
        for (int end = min_int(s + x->segment / step, steps); s < end; s++) {
            add_step(codes + s * step, x->depth, ring[s % RING], tokens);
            if (s < tokens) /* or the tile unit idles while the results' lines arrive */
                unrolled_for (int p = 0; p < 2; p++) prefetch_far(out + (size_t)s * w->rows, p * LINE);
            if (s + LEAD < steps) spread(ring[(s + LEAD) % RING], lines + (s + LEAD) * step_bytes, apart, format, step);
        }
        store_sums(sums, tokens);

        vf scale[2];
        unrolled_for (int p = 0; p < 2; p++) scale[p] = load_scales(scales[p] + group_at, 0, w->scale_format);
        twice_unrolled_for (int t = 0; t < tokens; t++) {
            const float own = input_scale[t * segments];
            unrolled_for (int p = 0; p < 2; p++) y[t][p] = fmadd(to_floats(sums[t][p]), scale[p] * own, y[t][p]);
        }
    }

    for (int p = 0; p < panels; p++, row += PANEL, out += PANEL) {
        const vf bias = tile->bias ? load_some(tile->bias + row, w->rows - row) : (vf){0};
        for (int t = 0; t < tokens; t++) store_some(out + (size_t)t * w->rows, y[t][p] + bias, w->rows - row);
    }
}

/* The tile's tokens are a multiple of `tokens`. */
INLINE void tile_blocks(const tk_panels *w, const tk_rounded *x, const tk_tile *tile, int tokens, const int format,
                        const int step) {
    const int upper = min_int(tokens, 16), lower = tokens - upper, both = lower > 0;
    const tile_shapes shapes = {
        .palette = 1,
        .bytes = {LINE, LINE, both * LINE, both * LINE, step, both * step, LINE, LINE},
        .rows = {upper, upper, lower, lower, upper, lower, step / 4, step / 4},
    };
    tile_configure(&shapes);
    for (int row = tile->first_row; row < tile->end_row; row += 2 * PANEL)
        for (int t = tile->first_token; t < tile->end_token; t += tokens)
            tile_block(w, x, tile, row, t, tokens, format, step);
    tile_release(); /* or the system saves 8 KiB of registers whenever it switches threads */
}

/* Whole blocks of tokens first, then a short one. `dot` takes what is too small or too ragged for tiles. */
static void dot_by_tiles(const tk_panels *w, const tk_rounded *x, const tk_tile *tile) {
    const int step = w->format == TK_TRITS ? 64 : 32;
    tk_tile part = *tile;
    while (part.first_token < tile->end_token) {
        const int left = tile->end_token - part.first_token, tokens = min_int(left, TILE_TOKENS);
        const int suits = left >= TILES_FROM && x->depth % step == 0 && x->segment % step == 0;
        part.end_token = tile->end_token - (suits ? left % tokens : 0);
        if (!suits) dot(w, x, &part);
        else if (w->format == TK_TRITS) tile_blocks(w, x, &part, tokens, TK_TRITS, 64);
        else if (w->format == TK_I4) tile_blocks(w, x, &part, tokens, TK_I4, 32);
        else if (w->format == TK_I5) tile_blocks(w, x, &part, tokens, TK_I5, 32);
        else if (w->format == TK_I6) tile_blocks(w, x, &part, tokens, TK_I6, 32);
        else tile_blocks(w, x, &part, tokens, TK_I8, 32);
        part.first_token = part.end_token;
    }
}
