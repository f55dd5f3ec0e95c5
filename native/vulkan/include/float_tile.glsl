// A GEMM's sums on floats, where a unit is 16 terms.

// The shader defines this: four quads of one of the tile's lines, with zeros past the sum's end.
void load_line(uint line, uint unit, out vec4 quads[4]);

#define EACH_QUAD(quad) [[unroll]] for (uint quad = 0; quad < 4; quad++)

shared vec4 staged[4][LINES];
float totals[OWN_ACROSS][OWN_DOWN];

// Sets `totals`.
void multiply(uint terms) {
  uint units = ceiling(terms, 16);
  precise float sums[OWN_ACROSS][OWN_DOWN];
  EACH_RESULT(i, j) sums[i][j] = 0, totals[i][j] = 0;
  vec4 ahead[OWN_LINES][4];  // the next unit, which loads while the present one is multiplied
  EACH_LINE(own, line) load_line(line, 0, ahead[own]);
  for (uint done = 0, unit = 0; done < units; done++, unit = next_unit(unit, units)) {
    EACH_LINE(own, line) EACH_QUAD(quad) staged[quad][line] = ahead[own][quad];
    barrier();
    EACH_LINE(own, line) load_line(line, next_unit(unit, units), ahead[own]);
    [[loop]] for (uint quad = 0; quad < 4; quad++) {
      vec4 second[OWN_DOWN];
      EACH_DOWN(j) second[j] = staged[quad][TILE_ROWS + DOWN(j)];
      EACH_ACROSS(i) {
        vec4 first = staged[quad][ACROSS(i)];
        EACH_DOWN(j) sums[i][j] = add_products(sums[i][j], first, second[j]);
      }
    }
    if (ends_lane(unit, units)) EACH_RESULT(i, j) totals[i][j] = added(totals[i][j], sums[i][j]), sums[i][j] = 0;
    barrier();
  }
}
