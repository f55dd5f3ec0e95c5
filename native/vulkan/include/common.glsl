// What every shader shares. The host reads binding numbers, argument names and which buffers are written
// from the SPIR-V, so a shader's declarations are its whole interface.

#extension GL_EXT_control_flow_attributes : require

#define READS(number, type, name) layout(binding = number) restrict readonly buffer name##_block { type name[]; }
#define WRITES(number, type, name) layout(binding = number) restrict buffer name##_block { type name[]; }

struct Token {
  uint id, slot, position;
  uint selection;  // in entry i: the token of the i-th selected row
};
layout(binding = 0) restrict readonly buffer Step {
  uint counts[4];  // tokens, selected rows, and INT_MAX
  Token tokens[];
};

// A command buffer serves a range of token counts, so a shader learns from the step how many of its rows are live.
// Every block of arguments starts with RANGE: the dispatch covers `extent` rows, from row `first` of counts[kind].
#define RANGE uint kind, first, extent
#define LIVE_ROWS min(extent, counts[kind] - min(first, counts[kind]))

// Work that does not fit one axis of the grid is folded over two.
#define FLAT_GROUP (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x)
#define THREAD gl_LocalInvocationIndex

const uint F32 = 0, F16 = 1, BF16 = 2, T1_58 = 3, I4 = 4, I8 = 5, I5 = 6, I6 = 7;
const float LOWEST = -3.0e38;
const uint SIGN = 0x80000000u, INFINITE = 0x7F800000u, QUIET_NAN = 0x7FC00000u;  // as bits: isnan may always be false

uint ceiling(uint count, uint size) { return (count + size - 1) / size; }

// The bits of a float that is about to be rounded up. NVIDIA's NaN is all ones, which a carry would turn into -0.
uint roundable_bits(float x) {
  uint bits = floatBitsToUint(x);
  return bits & SIGN | min(bits & ~SIGN, QUIET_NAN);
}

// Defines name_quad(row, column, width): four columns of a row, with zeros past its end.
// It needs the constant ALIGNED, which says that widths are multiples of 4.
#define READS_QUADS(number, name)                                                                       \
  READS(number, float, name);                                                                           \
  READS(number, vec4, name##4);                                                                         \
  vec4 name##_quad(uint row, uint column, uint width) {                                                 \
    uint at = row * width + column;                                                                     \
    if (column >= width) return vec4(0);                                                                \
    if (ALIGNED) return name##4[at / 4];                                                                \
    uint last = width - 1 - column;                                                                     \
    vec4 v = vec4(name[at], name[at + min(1, last)], name[at + min(2, last)], name[at + min(3, last)]); \
    return mix(v, vec4(0), greaterThan(uvec4(0, 1, 2, 3), uvec4(last)));                                \
  }

// `precise` forbids regrouping, so that two shaders which share a formula agree to the last bit.
// build.py extends it to fma.
float add_products(float sum, vec4 a, vec4 b) {
  precise float result = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
  return result;
}

float added(float a, float b) {
  precise float result = a + b;
  return result;
}
