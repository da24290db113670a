// Shares the rows among threads, kRowsPerPart at a time.
#include "add_norm/add_norm.h"

#include "parallel.h"

namespace mnmt {
namespace {

template <class Loop, class Tensors>
void for_each_part(const AddNorm& p, Loop loop, const Tensors& tensors) {
  const int64_t parts = (p.rows + kRowsPerPart - 1) / kRowsPerPart;
  const int64_t parts_per_task = 1 + 512 / p.width;  // enough to repay waking a thread
  const int64_t room = kAddNormScratchRows * padded_to_any_step(p.width);
  parallel_with_scratch(parts, parts_per_task, p.threads, room,
                        [&](int64_t part, Worker worker) { loop(p, tensors, part, worker.scratch); });
}

}  // namespace

void add_norm_forward(const AddNorm& problem, const AddNormForward& tensors) {
  for_each_part(problem, MNMT_FOR_ISA(problem.isa, add_norm_loops()).forward, tensors);
}

void add_norm_backward(const AddNorm& problem, const AddNormBackward& tensors) {
  for_each_part(problem, MNMT_FOR_ISA(problem.isa, add_norm_loops()).backward, tensors);
}

}  // namespace mnmt
