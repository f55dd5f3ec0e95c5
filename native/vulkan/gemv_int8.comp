// y = x W^T + bias for a few tokens, with int8 inputs and integer weights.
// With one token, each workgroup can round the floats x for itself. Otherwise it reads `codes` and `steps`.
// If GATED, a team's odd rows are those of a second matrix, `up`, and multiply the activation of the even ones.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(constant_id = 1) const bool ALIGNED = true;
layout(constant_id = 3) const bool GATED = false;
layout(constant_id = 6) const bool ROUNDS = false;
layout(constant_id = 22) const uint MOST_UNITS = 1;  // this and the next are room for the rounded input
layout(constant_id = 23) const uint MOST_BLOCKS = 1;
#include "product.glsl"
#include "integers.glsl"
#include "narrow.glsl"
#include "rounding.glsl"

READS(11, uvec4, up_words);
READS(12, float, up_scales);

const uint MATRICES = GATED ? 2 : 1;

shared uvec4 own_codes[4][MOST_UNITS];  // by run and then by unit, so that neighbouring threads read neighbours
shared uint peaks[MOST_BLOCKS];
shared vec2 own_scales[MOST_BLOCKS];

#define EACH_OWN_BLOCK(i) for (uint i = THREAD; i * block < cols; i += 128)

// Fills own_codes and own_scales. A thread makes whole runs, since a write to part of a uvec4 may rewrite the rest.
void round_input(uint row) {
  EACH_OWN_BLOCK(i) peaks[i] = 0;
  Norm norm = norm_of(row, cols);
  if (!NORMED) barrier();
  uint peak = 0;
  EACH_OWN_QUAD(k, cols) {
    uint own = peak_bits(normed_quad(row, k, cols, norm));
    if (block == cols) peak = max(peak, own);
    else atomicMax(peaks[k / block], own);
  }
  if (block == cols) atomicMax(peaks[0], peak);
  barrier();
  EACH_OWN_BLOCK(i) own_scales[i] = int8_scales(peaks[i]);
  barrier();
  for (uint run = THREAD; run < 4 * ceiling(cols, UNIT); run += 128) {
    float factor = own_scales[scale_index(0, 0, run, block)].x;
    uvec4 bytes;
    [[unroll]] for (uint i = 0; i < 4; i++)
      bytes[i] = int8_bytes(normed_quad(row, 16 * run + 4 * i, cols, norm), factor);
    own_codes[run % 4][run / 4] = bytes;
  }
  barrier();
}

float step_of(uint token, uint unit, uint run) {
  return ROUNDS ? own_scales[scale_index(0, unit, run, block)].y : steps[scale_index(token, unit, run, block)];
}

// A team's row r, counted from the workgroup's first.
uint own_row(uint r) { return (TEAM * ROWS + r) / MATRICES; }

bool is_up(uint r) { return r % MATRICES == 1; }

float scale_of(uint r, uint unit, uint run) {
  uint at = scale_index(weight_row(own_row(r)), unit, run, group);
  return is_up(r) ? up_scales[at] : scales[at];
}

uvec4 ahead[ROWS][4];  // the weights of this thread's next unit, which load during the work before it

void load(uint unit) {
  if (unit * UNIT >= cols) return;
  EACH_ROW(r) EACH_STORED(i) {
    uint at = unit_start(weight_row(own_row(r)), unit) + i;
    ahead[r][i] = is_up(r) ? up_words[at] : words[at];
  }
}

float result_of(uint n, uint r) {
  if (RUNS != 0) return team_sum(n, r);
  int dot = 0;
  [[unroll]] for (uint i = 0; i < TEAM_SIZE; i++) dot += int(of_lane[n * ROWS + r][TEAM * TEAM_SIZE + i]);
  return add_scaled(0, sum_of(dot), scale_of(r, 0, 0), step_of(input_row(n), 0, 0));
}

void main() {
  if (!find_share(TEAMS * ROWS / MATRICES, TOKENS)) return;
  uint input_rows[TOKENS];
  EACH_TOKEN(n) input_rows[n] = input_row(n);
  load(LANE);
  if (ROUNDS) round_input(input_rows[0]);

  int dots[TOKENS][ROWS];
  float sums[TOKENS][ROWS];
  EACH_TOKEN(n) EACH_ROW(r) dots[n][r] = 0, sums[n][r] = 0;
  for (uint unit = LANE; unit * UNIT < cols; unit += TEAM_SIZE) {
    uvec4 stored[ROWS][4];
    EACH_ROW(r) EACH_STORED(i) stored[r][i] = ahead[r][i];
    load(unit + TEAM_SIZE);
    EACH_RUN(run) EACH_TOKEN(n) {
      uvec4 inputs = ROUNDS ? own_codes[run][unit] : input_run(input_rows[n], unit, run);
      EACH_ROW(r) dots[n][r] += run_dot(weight_run(stored[r], run), inputs);
      if (!ends_segment(run)) continue;
      float step = step_of(input_rows[n], unit, run);
      EACH_ROW(r) sums[n][r] = add_scaled(sums[n][r], sum_of(dots[n][r]), scale_of(r, unit, run), step), dots[n][r] = 0;
    }
  }
  EACH_TOKEN(n) EACH_ROW(r) of_lane[n * ROWS + r][THREAD] = RUNS == 0 ? uint(dots[n][r]) : floatBitsToUint(sums[n][r]);
  barrier();

  uint n = LANE / ROWS, r = LANE % ROWS;
  if (n < TOKENS && !is_up(r)) finish_gated(n, own_row(r), result_of(n, r), GATED ? result_of(n, r + 1) : 1);
}
