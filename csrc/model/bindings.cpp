// The Transformer's kernels in the Python module.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>

#include "model/attention.h"
#include "model/best.h"
#include "parallel.h"

namespace nb = nanobind;

namespace mnmt {
namespace {

using PyMatrix = std::pair<uintptr_t, int64_t>;

Matrix matrix(PyMatrix m) { return {m.first, m.second}; }

void init_attention(Attention* self, Isa isa, int threads, Dtype dtype, int64_t groups, int64_t heads, int64_t size,
                    uintptr_t queries, uintptr_t keys, uintptr_t key_rows, bool causal, PyMatrix q, PyMatrix k,
                    PyMatrix v) {
  const auto spans = [](uintptr_t address) { return reinterpret_cast<const Span*>(address); };
  const auto rows = reinterpret_cast<const int64_t*>(key_rows);
  new (self) Attention{isa,         threads, dtype,  groups,    heads,     size,     spans(queries),
                       spans(keys), rows,    causal, matrix(q), matrix(k), matrix(v)};
}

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

void bind_model(nb::module_& m) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  m.def("best_of_rows", best_of_rows, without_gil);
  nb::class_<Attention>(m, "Attention")
      .def("__init__", init_attention)
      .def(
          "forward", [](const Attention& self, PyMatrix out) { attention_forward(self, matrix(out)); }, without_gil)
      .def(
          "backward",
          [](const Attention& self, PyMatrix out, PyMatrix q, PyMatrix k, PyMatrix v) {
            attention_backward(self, {matrix(out), matrix(q), matrix(k), matrix(v)});
          },
          without_gil);
}

}  // namespace mnmt
