/* Prints, for each format, whether the tier neon-i8mm gives the same products by tiles as by dot products. */
#include <stdio.h>
#include <stdlib.h>

#define tk_neon_i8mm static unused_tier /* or its other kernels would be compiled too */
#include "tiers/neon_i8mm.c"

enum { ROWS = 27, DEPTH = 160, GROUP = 32, TOKENS = 15, SEGMENTS = DEPTH / GROUP };

int main(void) {
    static _Alignas(LINE) uint8_t lines[2 * PANEL * DEPTH];
    static float scales[2 * PANEL * SEGMENTS], input_scales[TOKENS * SEGMENTS], x[DEPTH], y[2][TOKENS * ROWS];
    static int8_t codes[TOKENS * DEPTH];
    static int32_t sums[TOKENS * SEGMENTS];
    const tk_rounded inputs = {DEPTH, GROUP, SEGMENTS, codes, input_scales, sums};
    for (size_t i = 0; i < sizeof lines; i++) lines[i] = (uint8_t)rand();
    for (int i = 0; i < 2 * PANEL * SEGMENTS; i++) scales[i] = 1 + rand() % 100 / 7.0f;
    for (int t = 0; t < TOKENS; t++) {
        for (int i = 0; i < DEPTH; i++) x[i] = rand() % 2001 - 1000;
        round_row(&inputs, t, x, DEPTH, GROUP);
    }
    for (int format = TK_I8; format <= TK_TRITS; format++) {
        const tk_panels w = {format, ROWS, DEPTH, DEPTH, GROUP, TK_F32, lines, scales};
        dot(&w, &inputs, &(tk_tile){0, ROWS, 0, TOKENS, NULL, y[0]});
        dot_by_tiles(&w, &inputs, &(tk_tile){0, ROWS, 0, TOKENS, NULL, y[1]});
        puts(y[0][0] != 0 && !memcmp(y[0], y[1], sizeof y[0]) ? "same" : "different");
    }
}
