// Mining's CUDA kernels. Each call only enqueues work, on the given stream of the given device.
#pragma once

#include "mining/select.h"

namespace mnmt::cuda {

struct Stream {
  int device;
  uintptr_t handle;
};

// Products of some rows of x with some rows of y. With bounds, they are products of the rounded rows; without,
// they are cosines.
struct Tile {
  const float* values;  // [x.count, stride]
  int64_t stride;
  const Bound<float>*x_bounds, *y_bounds;
};

// Offers each row of x its best in the tile, and each row of y likewise, rescoring what the bounds let through.
void select_both_ways(Stream stream, Tile tile, Side x, Side y, int64_t dim, int k);

// The cosines of all pairs. Each side is [dim, count], with the dimensions in the order of the chains, and both
// counts are multiples of 4.
void float_tile(Stream stream, const float* x, int64_t rows, const float* y, int64_t columns, int64_t dim, float* out);

// Of each row of x with its `width` chosen rows of y.
void cosines(Stream stream, const float* x, const float* y, int64_t dim, const int32_t* chosen, int64_t count,
             int width, float* out);

void proposals(Stream stream, Margin margin, const Key* best, int64_t count, int k, const float* means,
               const float* other_means, Key* out);

}  // namespace mnmt::cuda
