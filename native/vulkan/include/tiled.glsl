// The shape of a GEMM. A workgroup makes a tile of results, TILE_ROWS across and TILE_TOKENS down.
// For each unit of the sum, it first stages the lines of both operands: TILE_ROWS of the first, and then the second's.

layout(constant_id = 20) const uint TILE_ROWS = 64;
layout(constant_id = 21) const uint TILE_TOKENS = 64;
const uint LINES = TILE_ROWS + TILE_TOKENS, OWN_LINES = (LINES + 127) / 128;

#define EACH_LINE(own, line) \
  [[unroll]] for (uint own = 0, line = THREAD; own < OWN_LINES; own++, line += 128) if (line < LINES)

// Without matrix hardware, the threads are 8 across and 16 down, and neighbours make neighbouring results.
const uint OWN_ACROSS = TILE_ROWS / 8, OWN_DOWN = TILE_TOKENS / 16;

#define ACROSS(i) (THREAD % 8 + 8 * i)
#define DOWN(j) (THREAD / 8 + 16 * j)
#define EACH_ACROSS(i) [[unroll]] for (uint i = 0; i < OWN_ACROSS; i++)
#define EACH_DOWN(j) [[unroll]] for (uint j = 0; j < OWN_DOWN; j++)
#define EACH_RESULT(i, j) EACH_DOWN(j) EACH_ACROSS(i)

// Calls `finish(down, across, sum)` for each of a thread's `sums`, in a loop: unrolled, the bounds and addresses would
// be most of the shader's code. The sums move up after each turn, since an index that varies would put them in memory.
#define FINISH_EACH(finish, sums)                                                              \
  [[loop]] for (uint across = 0; across < OWN_ACROSS; across++) {                              \
    EACH_DOWN(j) finish(DOWN(j), ACROSS(across), sums[0][j]);                                  \
    EACH_DOWN(j) [[unroll]] for (uint i = 1; i < OWN_ACROSS; i++) sums[i - 1][j] = sums[i][j]; \
  }
