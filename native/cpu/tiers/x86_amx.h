/* The tile unit: eight registers of up to 16 lines, named by literal numbers. With TK_EMULATE, the same in plain C.
 *
 *   tile_dot(c, a, b)   c[i][j] += the products of row i of a and quad j of each row of b, all signed bytes */

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16]; /* of a row, by register */
    uint8_t rows[16];
} tile_shapes;

#ifdef TK_EMULATE
static _Thread_local tile_shapes shapes_now;
static _Thread_local int32_t registers[8][16][16];

static void tile_configure(const tile_shapes *shapes) { shapes_now = *shapes; }
static void tile_release(void) { shapes_now = (tile_shapes){0}; }
static void tile_zero(int t) { memset(registers[t], 0, sizeof registers[t]); }

static void tile_load(int t, const void *from, size_t stride) {
    for (int i = 0; i < shapes_now.rows[t]; i++)
        memcpy(registers[t][i], (const char *)from + i * stride, shapes_now.bytes[t]);
}

static void tile_store(int t, void *to, size_t stride) {
    for (int i = 0; i < shapes_now.rows[t]; i++) memcpy((char *)to + i * stride, registers[t][i], shapes_now.bytes[t]);
}

static void tile_dot(int c, int a, int b) {
    for (int i = 0; i < shapes_now.rows[c]; i++)
        for (int k = 0; k < shapes_now.bytes[a]; k++)
            for (int j = 0; j < 16; j++)
                registers[c][i][j] += ((int8_t *)registers[a][i])[k] * ((int8_t *)registers[b][k / 4])[4 * j + k % 4];
}

#else /* GCC's intrinsics do not tell the optimiser which memory they touch */
#define tile_configure(shapes) __asm__ volatile("ldtilecfg %0" : : "m"(*(shapes)))
#define tile_release() __asm__ volatile("tilerelease")
#define tile_zero(t) __asm__ volatile("tilezero %tmm" #t)
#define tile_load(t, from, stride) \
    __asm__ volatile("tileloadd (%0,%1), %%tmm" #t : : "r"(from), "r"((size_t)(stride)) : "memory")
#define tile_store(t, to, stride) \
    __asm__ volatile("tilestored %%tmm" #t ", (%0,%1)" : : "r"(to), "r"((size_t)(stride)) : "memory")
#define tile_dot(c, a, b) __asm__ volatile("tdpbssd %tmm" #b ", %tmm" #a ", %tmm" #c)
#endif
