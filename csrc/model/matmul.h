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

// A task is one block of the result, which it sums kDepthBlock terms at a time. The packed right factor, and the
// packed left one where that is needed, share a core's L2 cache.
constexpr int kRowBlock = 240;
constexpr int kColumnBlock = 256;
constexpr int kDepthBlock = 256;
constexpr int kProductScratch = (kRowBlock + kColumnBlock) * kDepthBlock;  // floats

struct ResultBlock {
  int64_t first_row;
  int64_t first_column;
  int rows;
  int columns;
};

using MultiplyBlock = void (*)(const Product&, ResultBlock, float* scratch);

// clang-format off
namespace avx512   { MultiplyBlock block_multiplier(); }
namespace avx2     { MultiplyBlock block_multiplier(); }
namespace portable { MultiplyBlock block_multiplier(); }
// clang-format on

}  // namespace mnmt
