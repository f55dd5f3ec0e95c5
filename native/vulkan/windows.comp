// The ops on images, (height, width, channels) a row. A thread makes one element of y.
//   COUNT          the Step of a product that has a row for each position of each image
//   UNFOLD, FOLD   im2col and col2im
//   POOL           the largest or the mean of each window
//   POOL_GRADIENT  by x
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

const uint COUNT = 0, UNFOLD = 1, FOLD = 2, POOL = 3, POOL_GRADIENT = 4;
layout(local_size_x = 128) in;
layout(constant_id = 1) const uint OP = UNFOLD;
layout(constant_id = 2) const bool LARGEST = false;
layout(push_constant) uniform Arguments {
  RANGE;
  uint height, width, channels;
  uint kernel_y, kernel_x, stride_y, stride_x, padding_y, padding_x;
  uint down, across;  // positions
};

READS(1, float, x);
READS(2, float, dy);
WRITES(3, float, y);
WRITES(4, uint, product_counts);

#define IMAGE gl_WorkGroupID.y
#define AREA (kernel_y * kernel_x)

// Pixel `tap` of the window at `position`. Padding wraps around to a huge coordinate.
float pixel(uint position, uint tap, uint channel) {
  uint row = position / across * stride_y + tap / kernel_x - padding_y;
  uint column = position % across * stride_x + tap % kernel_x - padding_x;
  return row < height && column < width ? x[((IMAGE * height + row) * width + column) * channels + channel] : 0;
}

uint first_largest(uint position, uint channel) {
  uint best = 0;
  for (uint tap = 1; tap < AREA; tap++) if (pixel(position, tap, channel) > pixel(position, best, channel)) best = tap;
  return best;
}

float pooled(uint position, uint channel) {
  if (LARGEST) return pixel(position, first_largest(position, channel), channel);
  precise float sum = 0;
  for (uint tap = 0; tap < AREA; tap++) sum += pixel(position, tap, channel);
  return sum / AREA;
}

// A pixel's sum over all the windows that cover it.
float collected(uint place, uint channel) {
  uint row = place / width + padding_y, column = place % width + padding_x;
  precise float sum = 0;
  for (uint i = row % stride_y; i < kernel_y && i <= row; i += stride_y) {
    for (uint j = column % stride_x; j < kernel_x && j <= column; j += stride_x) {
      uint v = (row - i) / stride_y, u = (column - j) / stride_x, position = v * across + u, tap = i * kernel_x + j;
      uint at = IMAGE * down * across + position;
      if (v >= down || u >= across) continue;
      if (OP == FOLD) sum += x[(at * AREA + tap) * channels + channel];
      else if (!LARGEST) sum += dy[at * channels + channel] / AREA;
      else if (first_largest(position, channel) == tap) sum += dy[at * channels + channel];
    }
  }
  return sum;
}

void main() {
  uint k = gl_GlobalInvocationID.x, place = k / channels, channel = k % channels;
  if (OP == COUNT) {
    if (k == 0) product_counts[0] = LIVE_ROWS * down * across;
    return;
  }
  uint places = OP == UNFOLD ? down * across * AREA : OP == POOL ? down * across : height * width;
  if (IMAGE >= LIVE_ROWS || place >= places) return;
  float result;
  if (OP == UNFOLD) result = pixel(place / AREA, place % AREA, channel);
  else if (OP == POOL) result = pooled(place, channel);
  else result = collected(place, channel);
  y[IMAGE * places * channels + k] = result;
}
