// The Transformer's kernels in the Python module.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "model/add_norm.h"
#include "model/attention.h"
#include "model/best.h"
#include "model/matmul.h"
#include "parallel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace mnmt {
namespace {

const nb::call_guard<nb::gil_scoped_release> without_gil;

// A tensor's address, or 0 for none. It becomes whichever pointer the field that it fills is.
struct At {
  uintptr_t address;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};

using PyMatrix = std::pair<uintptr_t, int64_t>;
using PyFactor = std::tuple<uintptr_t, int64_t, int64_t>;

Matrix matrix(PyMatrix m) { return {m.first, m.second}; }

Factor factor(PyFactor f) {
  const auto [address, row_stride, column_stride] = f;
  return {At{address}, row_stride, column_stride};
}

void bind_attention(nb::module_& m) {
  const auto init = [](Attention* self, Isa isa, int threads, Dtype dtype, int64_t groups, int64_t heads, int64_t size,
                       int64_t query_count, int64_t key_count, uintptr_t queries, uintptr_t keys, uintptr_t key_rows,
                       bool causal, PyMatrix q, PyMatrix k, PyMatrix v) {
    new (self) Attention{isa,         threads,  dtype,        groups, heads,     size,      query_count, key_count,
                         At{queries}, At{keys}, At{key_rows}, causal, matrix(q), matrix(k), matrix(v)};
  };
  const auto forward = [](const Attention& self, PyMatrix out) { attention_forward(self, matrix(out)); };
  const auto backward = [](const Attention& self, PyMatrix out, PyMatrix q, PyMatrix k, PyMatrix v) {
    attention_backward(self, {matrix(out), matrix(q), matrix(k), matrix(v)});
  };
  nb::class_<Attention>(m, "Attention")
      .def("__init__", init, "isa"_a, "threads"_a, "dtype"_a, "groups"_a, "heads"_a, "size"_a, "query_count"_a,
           "key_count"_a, "queries"_a, "keys"_a, "key_rows"_a, "causal"_a, "q"_a, "k"_a, "v"_a)
      .def("forward", forward, without_gil)
      .def("backward", backward, without_gil);
}

void bind_add_norm(nb::module_& m) {
  const auto init = [](AddNorm* self, Isa isa, int threads, int64_t rows, int64_t width, Dtype branch_dtype,
                       Dtype normed_dtype, uintptr_t gain, uintptr_t keys, uint32_t site, uint32_t threshold) {
    new (self) AddNorm{isa, threads, rows, width, branch_dtype, normed_dtype, At{gain}, At{keys}, site, threshold};
  };
  const auto forward = [](const AddNorm& self, uintptr_t branch, uintptr_t bias, uintptr_t residual, uintptr_t shift,
                          uintptr_t total, uintptr_t normed, uintptr_t wide) {
    add_norm_forward(self, {At{branch}, At{bias}, At{residual}, At{shift}, At{total}, At{normed}, At{wide}});
  };
  const auto backward = [](const AddNorm& self, uintptr_t total, uintptr_t grad_total, uintptr_t grad_normed,
                           uintptr_t grad_wide, uintptr_t grad_branch, uintptr_t grad_residual, uintptr_t parts) {
    add_norm_backward(self, {At{total}, At{grad_total}, At{grad_normed}, At{grad_wide}, At{grad_branch},
                             At{grad_residual}, At{parts}});
  };
  m.attr("ROWS_PER_PART") = kRowsPerPart;
  nb::class_<AddNorm>(m, "AddNorm")
      .def("__init__", init, "isa"_a, "threads"_a, "rows"_a, "width"_a, "branch_dtype"_a, "normed_dtype"_a, "gain"_a,
           "keys"_a, "site"_a, "threshold"_a)
      .def("forward", forward, "branch"_a, "bias"_a, "residual"_a, "shift"_a, "total"_a, "normed"_a, "wide"_a,
           without_gil)
      .def("backward", backward, "total"_a, "grad_total"_a, "grad_normed"_a, "grad_wide"_a, "grad_branch"_a,
           "grad_residual"_a, "parts"_a, without_gil);
}

void bind_matmul(nb::module_& m) {
  const auto run = [](Isa isa, int threads, int64_t rows, int64_t columns, int64_t depth, PyFactor left, PyFactor right,
                      PyMatrix out, uintptr_t bias, bool accumulate, bool relu) {
    multiply({isa, threads, rows, columns, depth, factor(left), factor(right), At{out.first}, out.second, At{bias},
              accumulate, relu});
  };
  m.def("multiply", run, "isa"_a, "threads"_a, "rows"_a, "columns"_a, "depth"_a, "left"_a, "right"_a, "out"_a, "bias"_a,
        "accumulate"_a, "relu"_a, without_gil);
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
  bind_add_norm(m);
  bind_attention(m);
  bind_matmul(m);
  m.def("best_of_rows", best_of_rows, without_gil);
}

}  // namespace mnmt
