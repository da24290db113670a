// Mining's CUDA kernels. Each call only enqueues work, on the given stream of the given device.
#pragma once

#include "mining/select.h"

namespace mnmt::cuda {

struct Stream {
  int device;
  uintptr_t handle;  // a cudaStream_t
};

// ---- Float16 tiles. mnmt_kernels/mining/gpu_halves.py says in which order these run.

// A block of one corpus whose rows were rounded. A row's floor is a key, of which only the score counts.
struct RoundedSide {
  Side side;
  const Bound<float>* bounds;  // [side.count]
  Key* floors;                 // [side.count]: none is above its row's k-th true cosine at the end
  Key* lowers;                 // [side.count, k]: lower bounds on the cosines of k different pairs, or kNoKey
};

// A pair that may be a neighbour of its row or of its column. Both count within their blocks.
struct Candidate {
  int32_t row;
  int32_t column;
  float product;  // as it was in the tile
};

struct HalfSearch {
  RoundedSide x;
  RoundedSide y;
  int dim;
  int k;
  Candidate* shortlist;  // [room]
  int64_t room;
  unsigned long long* found;  // how many candidates there were. Those past `room` are lost
};

// The products of some rounded rows of x with some of y, which are the tile's columns. Its four numbers are multiples
// of 8, so it may end in padding, past the end of a block.
struct HalfTile {
  const uint16_t* products;  // float16 [rows, columns], aligned to 16 bytes
  int64_t first_row;
  int64_t first_column;
  int rows;
  int columns;
};

// Raises the `lowers` of the tile's rows and columns, each of the k from its own share of the pairs. They are not
// sorted.
void sample_lowers(Stream stream, const HalfSearch& search, const HalfTile& tile);

// Appends each pair whose upper bound reaches its row's floor or its column's.
void shortlist_tile(Stream stream, const HalfSearch& search, const HalfTile& tile);

// Offers the lower bounds of candidates `begin` to `end` to their rows' sorted `lowers`, and raises the floors to the
// k-th.
void raise_floors(Stream stream, const HalfSearch& search, int64_t begin, int64_t end);

// Of the first `count` candidates, offers the true cosine of each that still reaches a floor to both its rows' `best`.
void rescore(Stream stream, const HalfSearch& search, int64_t count);

// ---- Float32 tiles.

// Fills `out` [rows, columns] with the true cosines of x [dim, rows] and y [dim, columns]. The dimensions go through
// chain 0's, then chain 1's, and so on. Both counts are multiples of 4.
void float_tile(Stream stream, const float* x, int64_t rows, const float* y, int64_t columns, int64_t dim, float* out);

// Offers each row of x its best among the true `cosines` [x.count, stride], and each row of y likewise.
void select_both_ways(Stream stream, const float* cosines, int64_t stride, Side x, Side y, int k);

// ---- Rows.

// Fills `out` [count, width] with the cosines of each row of x [count, dim] and its `chosen` [count, width] rows of y.
void cosines(Stream stream, const float* x, const float* y, int64_t dim, const int32_t* chosen, int64_t count,
             int width, float* out);

// Fills `out` [count] with the key of each row's best margin among its `best` [count, k] neighbours, or kNoKey.
void proposals(Stream stream, Margin margin, const Key* best, int64_t count, int k, const float* means,
               const float* other_means, Key* out);

}  // namespace mnmt::cuda
