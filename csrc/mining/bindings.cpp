// Mining's part of the Python module, and the loops over rows that need no more than a binding.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>

#include "mining/addresses.h"
#include "mining/search.h"
#include "parallel.h"

namespace nb = nanobind;

namespace mnmt {
namespace {

template <class Body>
void each_row(int64_t count, int threads, const Body& body) {
  parallel_for(count, 256, threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

void normalize(Isa isa, int threads, uintptr_t rows, int64_t count, int64_t dim, uintptr_t unit) {
  const int64_t padded = (dim + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
  each_row(count, threads, [&](int64_t i) {
    mining_loops(isa).normalize(pointer<float>(rows) + i * dim, dim, pointer<float>(unit) + i * padded);
  });
}

// Of each row of x with its `width` chosen rows of y.
void cosines(Isa isa, int threads, uintptr_t x, uintptr_t y, int64_t dim, uintptr_t chosen, int64_t count, int width,
             uintptr_t out) {
  each_row(count, threads, [&](int64_t i) {
    mining_loops(isa).cosines(pointer<float>(x) + i * dim, pointer<float>(y), dim, pointer<int32_t>(chosen) + i * width,
                              width, pointer<float>(out) + i * width);
  });
}

// Each row's Bound, but for its offset.
void bounds(Isa isa, uintptr_t rows, int64_t count, int64_t dim, uintptr_t centre, uintptr_t out) {
  std::vector<float> centred(dim);
  std::vector<int8_t> bytes(dim);
  for (int64_t i = 0; i < count; ++i) {
    pointer<Bound<float>>(out)[i] = mining_loops(isa).quantize(pointer<float>(rows) + i * dim, pointer<float>(centre),
                                                               dim, centred.data(), bytes.data());
  }
}

void proposals(int threads, int margin, uintptr_t best, int64_t count, int k, uintptr_t means, uintptr_t other_means,
               uintptr_t out) {
  each_row(count, threads, [&](int64_t i) {
    pointer<Key>(out)[i] =
        propose(Margin(margin), pointer<Key>(best) + i * k, k, pointer<float>(means)[i], pointer<float>(other_means));
  });
}

// Keeps each pair, in order, unless one of its rows is in a pair that was kept.
void one_to_one(uintptr_t src, uintptr_t tgt, int64_t count, int64_t sources, int64_t targets, uintptr_t keep) {
  std::vector<bool> taken(sources + targets);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t a = pointer<int64_t>(src)[i], b = sources + pointer<int64_t>(tgt)[i];
    if ((pointer<bool>(keep)[i] = !taken[a] && !taken[b])) taken[a] = taken[b] = true;
  }
}

void init_search(Search* self, Isa isa, int threads, PySide x, PySide y, int64_t dim, int k, uintptr_t x_centre,
                 uintptr_t y_centre) {
  new (self) Search(isa, threads, side(x), side(y), dim, k, {pointer<float>(x_centre), pointer<float>(y_centre)});
}

}  // namespace

void bind_mining(nb::module_& m) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  m.attr("ROW_ALIGNMENT") = kRowAlignment;
  m.attr("NORM_SLACK") = kNormSlack;
  m.def("rounding_slack", [](int64_t dim) { return rounding_slack(dim); });
  m.def("shortlist_capacity", shortlist_capacity);
  m.def("has_byte_tiles", [](Isa isa) { return mining_loops(isa).byte_tile != nullptr; });
  m.def("normalize", normalize, without_gil);
  m.def("cosines", cosines, without_gil);
  m.def("bounds", bounds, without_gil);
  m.def("proposals", proposals, without_gil);
  m.def("one_to_one", one_to_one, without_gil);
  nb::class_<Search>(m, "Search")
      .def("__init__", init_search, without_gil)
      .def_prop_ro("tasks", &Search::tasks)
      .def("run", &Search::run, without_gil)
      .def("finish", &Search::finish, without_gil);
}

}  // namespace mnmt
