// A row's norm, by a workgroup of 128 threads. Whichever shader does it gets the same bits.
// It needs reduce.glsl, the constant ALIGNED and the argument `epsilon`.

// The shader defines this: columns k to k + 3 of the norm's input, with zeros past the row's end.
vec4 unnormed_quad(uint row, uint k, uint width);

layout(constant_id = 11) const bool NORMED = false;
layout(constant_id = 12) const bool CENTRED = false;

READS_QUADS(8, gain)
READS_QUADS(9, shift)

#define EACH_OWN_QUAD(k, end) for (uint k = 4 * THREAD; k < end; k += 4 * 128)

struct Norm {
  float mean, factor;
};

vec4 centred_quad(uint row, uint k, uint width, float mean) {
  precise vec4 v = unnormed_quad(row, k, width);
  if (CENTRED) v = mix(v - mean, vec4(0), greaterThanEqual(k + uvec4(0, 1, 2, 3), uvec4(width)));
  return v;
}

// Every thread must call it. Later passes read the row again, from the GPU's caches.
Norm norm_of(uint row, uint width) {
  precise float mean = 0, squares = 0, factor = 1;
  if (CENTRED) {
    EACH_OWN_QUAD(k, width) mean = add_products(mean, unnormed_quad(row, k, width), vec4(1));
    mean = group_sum(mean) / width;
  }
  if (NORMED) {
    EACH_OWN_QUAD(k, width) {
      vec4 v = centred_quad(row, k, width, mean);
      squares = add_products(squares, v, v);
    }
    factor = inversesqrt(group_sum(squares) / width + epsilon);
  }
  return Norm(mean, factor);
}

vec4 normed_quad(uint row, uint k, uint width, Norm norm) {
  precise vec4 v = centred_quad(row, k, width, norm.mean);
  if (NORMED) v = v * norm.factor * gain_quad(0, k, width);
  if (CENTRED) v += shift_quad(0, k, width);
  return v;
}
