// Mining's part of the Python module, and the loops over rows that need no more than a binding.
// mnmt_kernels/mining/reference.py has the same functions in plain torch.
#include <vector>

#include "mining/addresses.h"
#include "mining/search.h"
#include "mining/sizes.h"
#include "parallel.h"
#include "python.h"

namespace mnmt {
namespace {

constexpr int64_t kRowsPerTask = 256;

template <class Body>
void each_row(int64_t count, int threads, const Body& body) {
  parallel_for(count, kRowsPerTask, threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

void normalize(Isa isa, int threads, uintptr_t rows_at, int64_t count, int64_t dim, uintptr_t unit_at) {
  const float* const rows = At{rows_at};  // [count, dim]
  float* const unit = At{unit_at};        // [count, padded_dim]
  const int64_t padded_dim = sizes::round_up(dim, kRowAlignment);
  const MiningLoops& loops = mining_loops(isa);
  each_row(count, threads, [&](int64_t i) { loops.normalize(rows + i * dim, dim, unit + i * padded_dim); });
}

void cosines(Isa isa, int threads, uintptr_t x_at, uintptr_t y_at, int64_t dim, uintptr_t chosen_at, int64_t count,
             int width, uintptr_t out_at) {
  const float* const x = At{x_at};              // [count, dim]
  const float* const y = At{y_at};              // [any, dim]
  const int32_t* const chosen = At{chosen_at};  // [count, width] rows of y
  float* const out = At{out_at};                // [count, width]
  const MiningLoops& loops = mining_loops(isa);
  each_row(count, threads,
           [&](int64_t i) { loops.cosines(x + i * dim, y, dim, chosen + i * width, width, out + i * width); });
}

// Each row's Bound when it is rounded to bytes about the centre. The offsets are left at zero.
void bounds(Isa isa, uintptr_t rows_at, int64_t count, int64_t dim, uintptr_t centre_at, uintptr_t out_at) {
  const float* const rows = At{rows_at};      // [count, dim]
  const float* const centre = At{centre_at};  // [dim]
  Bound<float>* const out = At{out_at};       // [count]
  const TileLoop& loop = mining_loops(isa).bytes;
  std::vector<float> centred(dim);
  std::vector<int8_t> bytes(dim);
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t d = 0; d < dim; ++d) centred[d] = rows[i * dim + d] - centre[d];
    out[i] = loop.quantize(centred.data(), dim, bytes.data());
  }
}

void proposals(int threads, int margin, uintptr_t best_at, int64_t count, int k, uintptr_t means_at,
               uintptr_t other_means_at, uintptr_t out_at) {
  const Key* const best = At{best_at};                  // [count, k]
  const float* const means = At{means_at};              // [count]
  const float* const other_means = At{other_means_at};  // one for each row of the other side
  Key* const out = At{out_at};                          // [count]
  each_row(count, threads,
           [&](int64_t i) { out[i] = propose(Margin(margin), best + i * k, k, means[i], other_means); });
}

// Keeps each pair, in order, unless one of its rows is in a pair that was kept.
void one_to_one(uintptr_t src_at, uintptr_t tgt_at, int64_t count, int64_t sources, int64_t targets,
                uintptr_t keep_at) {
  const int64_t* const src = At{src_at};  // [count], each below `sources`
  const int64_t* const tgt = At{tgt_at};  // [count], each below `targets`
  bool* const keep = At{keep_at};         // [count]
  std::vector<bool> source_taken(sources);
  std::vector<bool> target_taken(targets);
  for (int64_t i = 0; i < count; ++i) {
    keep[i] = !source_taken[src[i]] && !target_taken[tgt[i]];
    if (keep[i]) {
      source_taken[src[i]] = true;
      target_taken[tgt[i]] = true;
    }
  }
}

void init_search(Search* self, Isa isa, int threads, nb::handle x, nb::handle y, int64_t dim, int k, bool rounded,
                 uintptr_t x_centre, uintptr_t y_centre, int64_t room, float caution) {
  const Side x_side = side_at(x);
  const Side y_side = side_at(y);
  const Numbers numbers = rounded ? Numbers::bytes : Numbers::floats;
  const SearchSettings settings{numbers, Centres{At{x_centre}, At{y_centre}}, room, caution};
  const nb::gil_scoped_release released;  // packing the panels takes a while
  new (self) Search(isa, threads, x_side, y_side, dim, k, settings);
}

bool has_byte_tiles(Isa isa) { return mining_loops(isa).bytes.add_hits != nullptr; }

}  // namespace

void bind_mining(nb::module_& m) {
  m.attr("ROW_ALIGNMENT") = kRowAlignment;
  m.attr("NORM_SLACK") = kNormSlack;
  m.def("rounding_slack", [](int64_t dim) { return rounding_slack(dim); }, "dim"_a);
  m.def("has_byte_tiles", has_byte_tiles, "isa"_a);
  m.def("normalize", normalize, "isa"_a, "threads"_a, "rows"_a, "count"_a, "dim"_a, "unit"_a, without_gil);
  m.def("cosines", cosines, "isa"_a, "threads"_a, "x"_a, "y"_a, "dim"_a, "chosen"_a, "count"_a, "width"_a, "out"_a,
        without_gil);
  m.def("bounds", bounds, "isa"_a, "rows"_a, "count"_a, "dim"_a, "centre"_a, "out"_a, without_gil);
  m.def("proposals", proposals, "threads"_a, "margin"_a, "best"_a, "count"_a, "k"_a, "means"_a, "other_means"_a,
        "out"_a, without_gil);
  m.def("one_to_one", one_to_one, "src"_a, "tgt"_a, "count"_a, "sources"_a, "targets"_a, "keep"_a, without_gil);
  nb::class_<Search>(m, "Search")
      .def("__init__", init_search, "isa"_a, "threads"_a, "x"_a, "y"_a, "dim"_a, "k"_a, "rounded"_a, "x_centre"_a,
           "y_centre"_a, "room"_a, "caution"_a)
      .def_prop_ro("tasks", &Search::tasks)
      .def("run", &Search::run, "begin"_a, "end"_a, without_gil)
      .def("finish", &Search::finish, without_gil);
}

}  // namespace mnmt
