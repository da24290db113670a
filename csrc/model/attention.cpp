// Shares the heads among threads. One thread does all of a head, so no result depends on their number.
#include "model/attention.h"

#include <algorithm>
#include <atomic>

#include "buffer.h"
#include "parallel.h"

namespace mnmt {
namespace {

int64_t padded(int64_t count) { return (count + 31) / 32 * 32; }  // to the widest instruction set's step

void run(const Attention& p, Matrix out, const AttentionGradients* gradients) {
  int64_t queries = 0, keys = 0;
  for (int64_t i = 0; i < p.groups; ++i)
    queries = std::max(queries, p.queries[i].count), keys = std::max(keys, p.keys[i].count);
  const int64_t panel = padded(std::max(queries, keys)) * padded(p.size), table = queries * padded(keys);
  const int64_t tasks = p.groups * p.heads, room = 6 * panel + 2 * table;
  const int64_t grain = std::max<int64_t>(32, tasks / (8 * p.threads));
  const int workers = std::min<int64_t>(p.threads, (tasks + grain - 1) / grain);
  const Buffer<float> scratch = allocate<float>(workers * room);  // here, where a failure can still be raised
  const AttendHead attend = MNMT_FOR_ISA(p.isa, attend_head(p.dtype));
  std::atomic<int64_t> next{0};
  parallel_for(workers, 1, p.threads, [&](int64_t worker, int64_t) {
    for (int64_t begin; (begin = next.fetch_add(grain)) < tasks;)
      for (int64_t i = begin; i < std::min(begin + grain, tasks); ++i)
        attend(p, i / p.heads, i % p.heads, out, gradients, {scratch.get() + worker * room, panel, table});
  });
}

}  // namespace

void attention_forward(const Attention& problem, Matrix out) { run(problem, out, nullptr); }

void attention_backward(const Attention& problem, const AttentionGradients& gradients) { run(problem, {}, &gradients); }

}  // namespace mnmt
