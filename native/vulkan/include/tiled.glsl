// The shape of a GEMM: a workgroup makes 64 x 64 results, and a thread 8 x 4 of them.
// For each unit, threads 0 to 63 stage one line of the first operand each, and the others one of the second.

const uint TILE = 64;

#define LINE (THREAD % TILE)
#define SIDE (THREAD / TILE)
#define ACROSS(i) (THREAD % 8 + 8 * i)  // a thread's lines of the first operand: neighbours write neighbours
#define DOWN(j) (THREAD / 8 + 16 * j)
#define EACH_ACROSS(i) [[unroll]] for (uint i = 0; i < 8; i++)
#define EACH_DOWN(j) [[unroll]] for (uint j = 0; j < 4; j++)
#define EACH_RESULT(i, j) EACH_DOWN(j) EACH_ACROSS(i)

// Loops over a thread's results. Unrolled, their bounds and addresses would be most of the shader's code.
#define EACH_RESULT_IN_TURN(i, j) [[loop]] for (uint j = 0; j < 4; j++) [[loop]] for (uint i = 0; i < 8; i++)
