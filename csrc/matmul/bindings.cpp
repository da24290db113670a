#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "matmul/matmul.h"
#include "python.h"

namespace mnmt {
namespace {

using PyMatrix = std::pair<uintptr_t, int64_t>;
using PyFactor = std::tuple<uintptr_t, int64_t, int64_t>;

Factor factor(PyFactor f) {
  const auto [address, row_stride, column_stride] = f;
  return {At{address}, row_stride, column_stride};
}

}  // namespace

void bind_matmul(nb::module_& m) {
  const auto run = [](Isa isa, int threads, int64_t rows, int64_t columns, int64_t depth, PyFactor left, PyFactor right,
                      PyMatrix out, uintptr_t bias, bool accumulate, bool relu) {
    multiply({isa, threads, rows, columns, depth, factor(left), factor(right), At{out.first}, out.second, At{bias},
              accumulate, relu});
  };
  m.def("multiply", run, "isa"_a, "threads"_a, "rows"_a, "columns"_a, "depth"_a, "left"_a, "right"_a, "out"_a, "bias"_a,
        "accumulate"_a, "relu"_a, without_gil);
}

}  // namespace mnmt
