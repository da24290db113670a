// A float32 matrix product. kernels/mnmt_kernels/matmul/ calls it, and says where it is used.
#pragma once

#include <cstdint>

#include "isa.h"

namespace mnmt {

// Strides are in elements, and one of the two is 1.
struct Factor {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// out [rows, columns] = left [rows, depth] × right [depth, columns]. No size is 0.
struct Product {
  Isa isa;
  int threads;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Factor left;
  Factor right;
  float* out;
  int64_t out_stride;
  const float* bias;  // [columns], added to every row; or null
  bool accumulate;    // add to what `out` holds. There is then no bias
  bool relu;          // applied last
};

void multiply(const Product& product);

// The right factor is packed a tile at a time, and the result summed over that tile in bands of kBandRows rows. The
// packed tile, and a band's left factor where that is packed too, share a core's L2 cache.
constexpr int kBandRows = 48;
constexpr int kMostDepth = 512;
constexpr int kRightTile = 256 * 256;  // floats
constexpr int kProductScratch = kRightTile + kBandRows * kMostDepth;

struct ResultBlock {
  int64_t first_row;
  int64_t first_column;
  int rows;
  int columns;
};

struct ProductLoops {
  // Packs the right factor's tile of the block's columns and of `depth` terms from `first_term` on.
  void (*pack)(const Product&, ResultBlock, int64_t first_term, int depth, float* scratch);
  // Adds those terms to the block.
  void (*add_terms)(const Product&, ResultBlock, int64_t first_term, int depth, float* scratch);
};

// clang-format off
namespace avx512   { ProductLoops product_loops(); }
namespace avx2     { ProductLoops product_loops(); }
namespace portable { ProductLoops product_loops(); }
// clang-format on

}  // namespace mnmt
