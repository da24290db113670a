// Bias, dropout, residual, layer norm and cast, a row at a time. kernels/mnmt_kernels/add_norm/reference.py has the
// formulas, under the same names.
#pragma once

#include <cstdint>

#include "floats.h"
#include "isa.h"

namespace mnmt {

constexpr float kNormEpsilon = 1e-5f;

// Every matrix is a contiguous [rows, width]. A null pointer is a tensor that the call does not have.
struct AddNorm {
  Isa isa;
  int threads;
  int64_t rows;
  int64_t width;
  Dtype branch_dtype;
  Dtype normed_dtype;
  const float* gain;    // null: there is no norm
  const int64_t* keys;  // one for each row. Null: there is no dropout
  uint32_t site;
  uint32_t threshold;  // out of 2²⁴, how many elements are dropped
};

struct AddNormForward {
  const void* branch;
  const float* bias;
  const float* residual;
  const float* shift;
  float* total;
  void* normed;
  float* wide;
};

// The parameters' gradients are summed over this many rows at a time, whatever the number of threads.
constexpr int kRowsPerPart = 64;

struct AddNormBackward {
  const float* total;
  const float* grad_total;
  const void* grad_normed;
  const float* grad_wide;
  void* grad_branch;
  float* grad_residual;
  float* parts;  // [parts, 3, width]: the gradients of the bias, the gain and the shift
};

void add_norm_forward(const AddNorm& problem, const AddNormForward& tensors);
void add_norm_backward(const AddNorm& problem, const AddNormBackward& tensors);

// The vector loops, each for one part's rows. Their scratch holds this many rows, padded to whole steps.
constexpr int kAddNormScratchRows = 6;

struct AddNormLoops {
  void (*forward)(const AddNorm&, const AddNormForward&, int64_t part, float* scratch);
  void (*backward)(const AddNorm&, const AddNormBackward&, int64_t part, float* scratch);
};

// clang-format off
namespace avx512   { AddNormLoops add_norm_loops(); }
namespace avx2     { AddNormLoops add_norm_loops(); }
namespace portable { AddNormLoops add_norm_loops(); }
// clang-format on

}  // namespace mnmt
