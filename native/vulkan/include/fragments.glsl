// A GEMM's tile on matrix hardware, where a subgroup multiplies whole fragments: M tokens by N rows, K terms at a time.
// Each subgroup has a block of the tile's fragments. It needs tiled.glsl.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require

// The validation layer 1.4.313 finds a fragment's size only if its constants are the first.
layout(constant_id = 0) const uint M = 16;
layout(constant_id = 1) const uint N = 16;
layout(constant_id = 2) const uint K = 16;
layout(constant_id = 22) const uint SUBGROUPS_ACROSS = 2;
layout(constant_id = 23) const uint SUBGROUPS_DOWN = 2;
const uint SUBGROUPS = SUBGROUPS_ACROSS * SUBGROUPS_DOWN;
const uint FRAGMENTS_ACROSS = TILE_ROWS / N / SUBGROUPS_ACROSS, FRAGMENTS_DOWN = TILE_TOKENS / M / SUBGROUPS_DOWN;

#define INPUTS(type) coopmat<type, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define WEIGHTS(type) coopmat<type, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define SUMS(type) coopmat<type, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

// Where a subgroup's fragment starts in the tile.
#define ROW_OF(i) ((gl_SubgroupID % SUBGROUPS_ACROSS * FRAGMENTS_ACROSS + i) * N)
#define TOKEN_OF(j) ((gl_SubgroupID / SUBGROUPS_ACROSS * FRAGMENTS_DOWN + j) * M)
#define EACH_FRAGMENT_ACROSS(i) [[unroll]] for (uint i = 0; i < FRAGMENTS_ACROSS; i++)
#define EACH_FRAGMENT_DOWN(j) [[unroll]] for (uint j = 0; j < FRAGMENTS_DOWN; j++)
#define EACH_FRAGMENT(i, j) EACH_FRAGMENT_ACROSS(i) EACH_FRAGMENT_DOWN(j)

// A line is 64 bytes of a unit. Its four spare words keep neighbouring lines in different banks.
const uint STRIDE = 20;
shared uint staged[LINES * STRIDE];

void stage(uint line, uint quarter, uvec4 bytes) {
  [[unroll]] for (uint i = 0; i < 4; i++) staged[line * STRIDE + 4 * quarter + i] = bytes[i];
}

// Adds the staged products of K terms, from a line's word `word` on, to `sums`.
#define MULTIPLY(type, word, sums)                                                                                  \
  INPUTS(type) inputs[FRAGMENTS_DOWN];                                                                              \
  EACH_FRAGMENT_DOWN(j) coopMatLoad(inputs[j], staged, (TILE_ROWS + TOKEN_OF(j)) * STRIDE + word, STRIDE, BY_ROWS); \
  EACH_FRAGMENT_ACROSS(i) {                                                                                         \
    WEIGHTS(type) weights;                                                                                          \
    coopMatLoad(weights, staged, ROW_OF(i) * STRIDE + word, STRIDE, BY_COLUMNS);                                    \
    EACH_FRAGMENT_DOWN(j) sums[i][j] = coopMatMulAdd(inputs[j], weights, sums[i][j]);                               \
  }

// Which thread holds which element is the device's secret, so a fragment leaves through shared memory.
shared float leaving[SUBGROUPS * M * N];

// Calls `finish(token, row, sum)` for each element of the f32 `fragments`.
#define FINISH_FRAGMENTS(finish, fragments)                                                  \
  EACH_FRAGMENT(i, j) {                                                                      \
    coopMatStore(fragments[i][j], leaving, gl_SubgroupID * M * N, N, BY_ROWS);               \
    barrier();                                                                               \
    [[loop]] for (uint at = gl_SubgroupInvocationID; at < M * N; at += 128 / SUBGROUPS)      \
      finish(TOKEN_OF(j) + at / N, ROW_OF(i) + at % N, leaving[gl_SubgroupID * M * N + at]); \
    barrier();                                                                               \
  }
