// The shape of a GEMV: a workgroup's threads form teams, and a team has ROWS rows and 1 or 4 tokens.
// With one token, the workgroup can do the norm of its input for itself, which saves a barrier.

layout(constant_id = 4) const uint TOKENS = 1;
layout(constant_id = 20) const uint ROWS = 2;
layout(constant_id = 21) const uint TEAM_SIZE = 16;  // LANES, unless the whole sum is an integer
const uint TEAMS = 128 / TEAM_SIZE;
#include "reduce.glsl"
#include "norm.glsl"

READS_QUADS(3, x)

#define LANE (THREAD % TEAM_SIZE)
#define TEAM (THREAD / TEAM_SIZE)
#define EACH_ROW(r) [[unroll]] for (uint r = 0; r < ROWS; r++)
#define EACH_TOKEN(n) [[unroll]] for (uint n = 0; n < TOKENS; n++)

vec4 unnormed_quad(uint row, uint k, uint width) { return x_quad(row, k, width); }

// The bits of each thread's sum for token n and row r, at n * ROWS + r. The spare column keeps banks apart.
shared uint of_lane[ROWS * TOKENS][128 + 1];

float team_sum(uint n, uint r) {
  precise float total = 0;
  [[unroll]] for (uint i = 0; i < LANES; i++) total += uintBitsToFloat(of_lane[n * ROWS + r][TEAM * TEAM_SIZE + i]);
  return total;
}
