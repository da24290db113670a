#include "best/best.h"
#include "parallel.h"
#include "python.h"

namespace mnmt {
namespace {

void best_of_rows(Isa isa, int threads, uintptr_t logits, int64_t rows, int64_t count, int64_t apart, int k,
                  uintptr_t values, uintptr_t columns, uintptr_t at_apart) {
  const BestOfRow best = MNMT_FOR_ISA(isa, best_of_row());
  parallel_for(rows, 1 + (1 << 16) / count, threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      reinterpret_cast<float*>(at_apart)[i] =
          best(reinterpret_cast<const float*>(logits) + i * count, count, apart, k,
               reinterpret_cast<float*>(values) + i * k, reinterpret_cast<int64_t*>(columns) + i * k);
  });
}

}  // namespace

void bind_best(nb::module_& m) {
  m.def("best_of_rows", best_of_rows, "isa"_a, "threads"_a, "logits"_a, "rows"_a, "count"_a, "apart"_a, "k"_a,
        "values"_a, "columns"_a, "at_apart"_a, without_gil);
}

}  // namespace mnmt
