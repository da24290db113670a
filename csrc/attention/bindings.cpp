#include <nanobind/stl/pair.h>

#include "attention/attention.h"
#include "python.h"

namespace mnmt {
namespace {

using PyMatrix = std::pair<uintptr_t, int64_t>;

Matrix matrix(PyMatrix m) { return {m.first, m.second}; }

}  // namespace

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

}  // namespace mnmt
