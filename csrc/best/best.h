// What beam search needs of a row of logits, without writing its log-softmax.
#pragma once

#include <cstdint>

#include "isa.h"

namespace mnmt {

// Fills `values` and `columns` with the row's k largest log-probabilities but for that at `apart`, which it returns.
// They are in order, the lower column first among equals. Where there are fewer than k, the rest are -inf.
using BestOfRow = float (*)(const float* row, int64_t count, int64_t apart, int k, float* values, int64_t* columns);

// clang-format off
namespace avx512   { BestOfRow best_of_row(); }
namespace avx2     { BestOfRow best_of_row(); }
namespace portable { BestOfRow best_of_row(); }
// clang-format on

}  // namespace mnmt
