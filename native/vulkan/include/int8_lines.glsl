// Loads an int8 GEMM's next unit, while the present one is multiplied. It needs integers.glsl and tiled.glsl.

uvec4 ahead[OWN_LINES][4];          // runs
float ahead_factors[OWN_LINES][4];  // the scales or steps of those that end a segment

void load(uint unit) {
  EACH_LINE(own, line) {
    if (line < TILE_ROWS) {
      uint row = weight_row(line);
      uvec4 stored[4];
      EACH_STORED(i) stored[i] = words[unit_start(row, unit) + i];
      EACH_RUN(run) ahead[own][run] = weight_run(stored, run);
      EACH_RUN(run) if (ends_segment(run)) ahead_factors[own][run] = scales[scale_index(row, unit, run, group)];
    } else {
      uint row = input_row(line - TILE_ROWS);
      EACH_RUN(run) ahead[own][run] = input_run(row, unit, run);
      EACH_RUN(run) if (ends_segment(run)) ahead_factors[own][run] = steps[scale_index(row, unit, run, block)];
    }
  }
}

// Integers may be added in any order, and the plain one reads memory best.
uint unit_after(uint unit, uint units) { return RUNS == 0 ? min(unit + 1, units - 1) : next_unit(unit, units); }

// `sum` is scaled already, unless the row has one pair of scales.
void finish_scaled(uint n, uint r, float sum) {
  finish(n, r, RUNS == 0 ? add_scaled(0, sum, scales[weight_row(r)], steps[input_row(n)]) : sum);
}
