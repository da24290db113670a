// The loss of each row and its gradients. kernels/mnmt_kernels/loss/reference.py has the formulas, under the
// same names; kernels/mnmt_kernels/loss/terms.py has Work, Saved and Terms.
#pragma once

#include <cstdint>
#include <optional>

#include "floats.h"
#include "isa.h"

namespace mnmt {

// Which sums a call needs.
enum Work : unsigned {
  PAIRED = 1,
  SMOOTH_A = 2,
  SMOOTH_B = 4,
  KL_AB = 8,
  KL_BA = 16,
  STATS = 32,
};

// What the forward keeps of a row.
struct Saved {
  float max_a, log_sum_a, max_b, log_sum_b, kl_ab, kl_ba, nll, ce, correct, counted;
};

struct Terms {
  double w0, w1, k0, k1, smoothing;
};

// A tensor [outer, inner, vocab], with strides in elements. `data` is 0 for an absent one.
struct View {
  uintptr_t data;
  int64_t outer_stride, inner_stride, column_stride;
};

struct Problem {
  Isa isa;
  int threads;
  Dtype dtype;
  int64_t rows, inner, vocab;
  View a, b;
  const int64_t* target;
  Terms terms;
  unsigned work;
};

// The caller has checked the targets; a row whose target is outside the vocabulary is ignored, never read.
void loss_forward(const Problem& problem, std::optional<int64_t> ignore_index, float* loss, Saved* saved);

// A gradient has unit column stride, and either is its own logits or overlaps no input.
void loss_backward(const Problem& problem, const Saved* saved, const float* upstream, View grad_a, View grad_b);

// Both, a row at a time, so that the gradient reads the row from the cache.
void loss_fused(const Problem& problem, std::optional<int64_t> ignore_index, const float* upstream, float* loss,
                Saved* saved, View grad_a, View grad_b);

}  // namespace mnmt
