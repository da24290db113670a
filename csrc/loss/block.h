// The interface between the loss's row logic and its vector loops, which see one block of columns at a time.
#pragma once

#include <cfloat>

#include "loss/loss.h"

namespace mnmt {

// Columns in a block. The forward reads a block twice, for its maximum and its sums, so it must stay in cache.
constexpr int kBlock = 4096;

// Sums over some columns of a row, with x = a - max and y the same for the other row.
struct Sums {
  double max = -FLT_MAX;  // never -inf, so that x is not NaN where all is masked
  double exp = 0;         // Σ eˣ
  double shifted = 0;     // Σ x
  double cross = 0;       // Σ eˣ·(x - y)
};

struct Summary {
  Sums a, b;
};

// With x and y as above, one side's gradient is eˣ·(own + cross·(x - y)) - other·eʸ - uniform.
struct Slope {
  float max, own, cross, other, uniform;
  float target;  // the whole gradient at the target's column
};

// What a call's gradient loop computes, beside the Work flags KL_AB and KL_BA.
enum Outputs : unsigned { GRAD_A = 1, GRAD_B = 2 };

template <class T>
struct BlockKernels {
  // b is read only with PAIRED.
  Summary (*summarize)(const T* a, const T* b, int count);
  // `target` is a column of this block, or outside [0, count).
  void (*gradient)(const T* a, const T* b, T* grad_a, T* grad_b, int count, int64_t target, const Slope& slope_a,
                   const Slope& slope_b);
};

// clang-format off
namespace avx512   { template <class T> BlockKernels<T> block_kernels(unsigned work, unsigned outputs); }
namespace avx2     { template <class T> BlockKernels<T> block_kernels(unsigned work, unsigned outputs); }
namespace portable { template <class T> BlockKernels<T> block_kernels(unsigned work, unsigned outputs); }
// clang-format on

}  // namespace mnmt
