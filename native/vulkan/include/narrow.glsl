// The shape of a GEMV: a workgroup is 8 teams of 16 lanes, and a team has 2 rows and 1 or 4 tokens.

layout(constant_id = 4) const uint TOKENS = 1;
const uint ROWS = 2, TEAMS = 8, MOST_TOKENS = 4;

#define LANE (THREAD % LANES)
#define TEAM (THREAD / LANES)
#define FIRST_ROW (TEAM * ROWS)
#define EACH_ROW(r) [[unroll]] for (uint r = 0; r < ROWS; r++)
#define EACH_TOKEN(n) [[unroll]] for (uint n = 0; n < TOKENS; n++)

shared float of_lane[ROWS * MOST_TOKENS][TEAMS * LANES + 1];  // the spare column keeps rows in different banks

// Lane n * ROWS + r gets the team's sum for token n and row r.
float team_sum(float sums[MOST_TOKENS][ROWS]) {
  EACH_TOKEN(n) EACH_ROW(r) of_lane[n * ROWS + r][THREAD] = sums[n][r];
  barrier();
  precise float total = 0;
  [[unroll]] for (uint i = 0; i < LANES; i++) total += of_lane[LANE % (ROWS * TOKENS)][TEAM * LANES + i];
  return total;
}
