// The scans of the delta rule's gradient. They keep no matrix S of an earlier token: each builds S again, or its
// gradient G from the last token back. A thread holds one column or one row, so that its sums need no other thread.
//   COLUMNS_OF_S  y = the error, v - S^T k
//   COLUMNS_OF_G  y = the gradient of the change, which is share * error
//   ROWS_OF_S     y = one term of k's gradient, and dq = q's. It and the next need the results of the first two
//   ROWS_OF_G     y = the other term of k's gradient
// The grid is (columns or rows / 64, value heads, tokens), and a sequence's first token stands for all of it.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "delta.glsl"

const uint COLUMNS_OF_S = 0, COLUMNS_OF_G = 1, ROWS_OF_S = 2, ROWS_OF_G = 3;
layout(local_size_x = 64) in;
layout(constant_id = 1) const bool ALIGNED = true;
layout(constant_id = 2) const uint SCAN = COLUMNS_OF_S;
layout(constant_id = 3) const uint LENGTH = 128;  // of a thread's column or row
layout(push_constant) uniform Arguments { RANGE; uint key_heads, value_heads, key_dim, value_dim; };

// All but x have a row for each token and value head.
READS(1, float, x);
READS(2, Gates, gates);
READS_QUADS(3, q)
READS_QUADS(4, k)
READS_QUADS(5, dy)
READS_QUADS(6, errors)
READS_QUADS(7, d_changes)
WRITES(8, float, y);
WRITES(9, float, dq);

const uint QUADS = (LENGTH + 3) / 4;
vec4 held[QUADS];

#define EACH_QUAD(i) [[unroll]] for (uint i = 0; i < QUADS; i++)
#define ADD(factor, name) EACH_QUAD(i) held[i] += (factor) * name##_quad(row, 4 * i, LENGTH)
#define DOT(sum, name) EACH_QUAD(i) sum += dot(held[i], name##_quad(row, 4 * i, LENGTH))

void main() {
  uint start = gl_WorkGroupID.z, head = gl_WorkGroupID.y, own = gl_GlobalInvocationID.x;
  uint count = SCAN < ROWS_OF_S ? value_dim : key_dim, width = 2 * key_heads * key_dim + value_heads * value_dim;
  if (start >= LIVE_ROWS || tokens[start].position != 0 || own >= count) return;
  bool backwards = SCAN == COLUMNS_OF_G || SCAN == ROWS_OF_G;
  EACH_QUAD(i) held[i] = vec4(0);
  for (uint done = 0, end = sequence_end(start, LIVE_ROWS); start + done < end; done++) {
    uint token = backwards ? end - 1 - done : start + done, row = token * value_heads + head, at = row * count + own;
    float keep = gates[row].keep, share = gates[row].share, sum = 0;
    if (!backwards) EACH_QUAD(i) held[i] *= keep;
    if (SCAN == COLUMNS_OF_S) {
      DOT(sum, k);
      float error = x[token * width + 2 * key_heads * key_dim + head * value_dim + own] - sum;
      ADD(share * error, k);
      y[at] = error;
    } else if (SCAN == COLUMNS_OF_G) {
      ADD(dy[at], q);
      DOT(sum, k);
      ADD(-share * sum, k);
      y[at] = sum;
    } else if (SCAN == ROWS_OF_S) {
      DOT(sum, d_changes);
      y[at] = -share * sum;
      ADD(share * k[at], errors);
      sum = 0;
      DOT(sum, dy);
      dq[at] = sum;
    } else {
      ADD(q[at], dy);
      DOT(sum, errors);
      ADD(-share * k[at], d_changes);
      y[at] = share * sum;
    }
    if (backwards) EACH_QUAD(i) held[i] *= keep;
  }
}
