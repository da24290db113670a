// Attention over sentences that lie end to end, with no padding. kernels/mnmt_kernels/attention/cpu.py is its caller.
#pragma once

#include <cstdint>

#include "floats.h"
#include "isa.h"

namespace mnmt {

// Rows of heads·size elements. The stride is in elements.
struct Matrix {
  uintptr_t data;
  int64_t stride;
};

struct Span {
  int64_t start, count;
};

// Each group's queries attend to that group's keys, of which there is at least one; with `causal`, one for each query.
// A group may have neither. The spans ascend, and a row that is in none is filler, whose results are 0.
struct Attention {
  Isa isa;
  int threads;
  Dtype dtype;
  int64_t groups, heads, size;
  int64_t query_count, key_count;  // rows, filler included
  const Span *queries, *keys;
  const int64_t* key_rows;  // if not null, the keys' spans are of this list of rows
  bool causal;
  Matrix q, k, v;
};

struct AttentionGradients {
  Matrix out, q, k, v;
};

void attention_forward(const Attention& problem, Matrix out);

// It computes the probabilities again, so the forward saves nothing. No two groups may share a key.
void attention_backward(const Attention& problem, const AttentionGradients& gradients);

// A thread's room for one head of one group, in floats: six panels of `panel`, and two tables of `table`.
struct Scratch {
  float* data;
  int64_t panel, table;
};

// The vector loops, for one head of one group. `gradients` is null in the forward.
using AttendHead = void (*)(const Attention&, int64_t group, int64_t head, Matrix out,
                            const AttentionGradients* gradients, Scratch);

// clang-format off
namespace avx512   { AttendHead attend_head(Dtype); }
namespace avx2     { AttendHead attend_head(Dtype); }
namespace portable { AttendHead attend_head(Dtype); }
// clang-format on

}  // namespace mnmt
