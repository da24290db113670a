// Shares the heads among threads. One thread does all of a head, so no result depends on their number.
#include "attention/attention.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "parallel.h"

namespace mnmt {
namespace {

void run(const Attention& p, Matrix out, const AttentionGradients* gradients) {
  std::vector<int64_t> groups;  // those that are not empty
  int64_t queries = 0;
  int64_t keys = 0;
  for (int64_t i = 0; i < p.groups; ++i) {
    if (p.queries[i].count) groups.push_back(i);
    queries = std::max(queries, p.queries[i].count);
    keys = std::max(keys, p.keys[i].count);
  }
  const int64_t panel = padded_to_any_step(std::max(queries, keys)) * padded_to_any_step(p.size);
  const int64_t table = queries * padded_to_any_step(keys);
  const int64_t tasks = groups.size() * p.heads;
  const int64_t grain = std::max<int64_t>(16, tasks / (32 * p.threads));
  const AttendHead attend = MNMT_FOR_ISA(p.isa, attend_head(p.dtype));
  parallel_with_scratch(tasks, grain, p.threads, 6 * panel + 2 * table, [&](int64_t task, Worker worker) {
    attend(p, groups[task / p.heads], task % p.heads, out, gradients, {worker.scratch, panel, table});
  });
}

// Writes zeros to those of the matrix's rows that are in no span.
void clear_filler(const Attention& p, const Span* spans, int64_t rows, Matrix matrix) {
  const int64_t element = p.dtype == Dtype::float32 ? 4 : 2;
  int64_t row = 0;
  const auto clear_up_to = [&](int64_t end) {
    for (; row < end; ++row)
      std::memset(reinterpret_cast<char*>(matrix.data) + row * matrix.stride * element, 0, p.heads * p.size * element);
  };
  for (int64_t i = 0; i < p.groups; ++i) {
    if (!spans[i].count) continue;
    clear_up_to(spans[i].start);
    row += spans[i].count;
  }
  clear_up_to(rows);
}

}  // namespace

void attention_forward(const Attention& problem, Matrix out) {
  clear_filler(problem, problem.queries, problem.query_count, out);
  run(problem, out, nullptr);
}

void attention_backward(const Attention& problem, const AttentionGradients& gradients) {
  clear_filler(problem, problem.queries, problem.query_count, gradients.q);
  clear_filler(problem, problem.keys, problem.key_count, gradients.k);
  clear_filler(problem, problem.keys, problem.key_count, gradients.v);
  run(problem, {}, &gradients);
}

}  // namespace mnmt
