// The optional Python module of the CUDA kernels. mining.h has the shapes.
#include "mining/addresses.h"
#include "mining/cuda/mining.h"
#include "python.h"

namespace mnmt::bindings {
namespace {

template <class T>
T field(nb::handle fields, const char* name) {
  return nb::cast<T>(fields.attr(name));
}

// Reads a `Stream` of mnmt_kernels/mining/gpu_card.py.
cuda::Stream stream_at(nb::handle stream) { return {field<int>(stream, "device"), field<uintptr_t>(stream, "handle")}; }

// These three read the named tuples of mnmt_kernels/mining/gpu_halves.py.
cuda::RoundedSide rounded_side_at(nb::handle fields) {
  cuda::RoundedSide rounded;
  rounded.side = side_at(fields.attr("side"));
  rounded.bounds = At{field<uintptr_t>(fields, "bounds")};
  rounded.floors = At{field<uintptr_t>(fields, "floors")};
  rounded.lowers = At{field<uintptr_t>(fields, "lowers")};
  return rounded;
}

cuda::HalfSearch search_at(nb::handle fields) {
  cuda::HalfSearch search;
  search.x = rounded_side_at(fields.attr("x"));
  search.y = rounded_side_at(fields.attr("y"));
  search.dim = field<int>(fields, "dim");
  search.k = field<int>(fields, "k");
  search.shortlist = At{field<uintptr_t>(fields, "shortlist")};
  search.room = field<int64_t>(fields, "room");
  search.found = At{field<uintptr_t>(fields, "found")};
  return search;
}

cuda::HalfTile tile_at(nb::handle fields) {
  cuda::HalfTile tile;
  tile.products = At{field<uintptr_t>(fields, "products")};
  tile.first_row = field<int64_t>(fields, "first_row");
  tile.first_column = field<int64_t>(fields, "first_column");
  tile.rows = field<int>(fields, "rows");
  tile.columns = field<int>(fields, "columns");
  return tile;
}

void sample_lowers(nb::handle stream, nb::handle search, nb::handle tile) {
  cuda::sample_lowers(stream_at(stream), search_at(search), tile_at(tile));
}

void shortlist_tile(nb::handle stream, nb::handle search, nb::handle tile) {
  cuda::shortlist_tile(stream_at(stream), search_at(search), tile_at(tile));
}

void raise_floors(nb::handle stream, nb::handle search, int64_t begin, int64_t end) {
  cuda::raise_floors(stream_at(stream), search_at(search), begin, end);
}

void rescore(nb::handle stream, nb::handle search, int64_t count) {
  cuda::rescore(stream_at(stream), search_at(search), count);
}

void select_both_ways(nb::handle stream, uintptr_t cosines, int64_t stride, nb::handle x, nb::handle y, int k) {
  cuda::select_both_ways(stream_at(stream), At{cosines}, stride, side_at(x), side_at(y), k);
}

void float_tile(nb::handle stream, uintptr_t x, int64_t rows, uintptr_t y, int64_t columns, int64_t dim,
                uintptr_t out) {
  cuda::float_tile(stream_at(stream), At{x}, rows, At{y}, columns, dim, At{out});
}

void cosines(nb::handle stream, uintptr_t x, uintptr_t y, int64_t dim, uintptr_t chosen, int64_t count, int width,
             uintptr_t out) {
  cuda::cosines(stream_at(stream), At{x}, At{y}, dim, At{chosen}, count, width, At{out});
}

void proposals(nb::handle stream, int margin, uintptr_t best, int64_t count, int k, uintptr_t means,
               uintptr_t other_means, uintptr_t out) {
  cuda::proposals(stream_at(stream), Margin(margin), At{best}, count, k, At{means}, At{other_means}, At{out});
}

}  // namespace
}  // namespace mnmt::bindings

NB_MODULE(_cuda, m) {
  using namespace mnmt::bindings;
  m.def("sample_lowers", sample_lowers, "stream"_a, "search"_a, "tile"_a);
  m.def("shortlist_tile", shortlist_tile, "stream"_a, "search"_a, "tile"_a);
  m.def("raise_floors", raise_floors, "stream"_a, "search"_a, "begin"_a, "end"_a);
  m.def("rescore", rescore, "stream"_a, "search"_a, "count"_a);
  m.def("select_both_ways", select_both_ways, "stream"_a, "cosines"_a, "stride"_a, "x"_a, "y"_a, "k"_a);
  m.def("float_tile", float_tile, "stream"_a, "x"_a, "rows"_a, "y"_a, "columns"_a, "dim"_a, "out"_a);
  m.def("cosines", cosines, "stream"_a, "x"_a, "y"_a, "dim"_a, "chosen"_a, "count"_a, "width"_a, "out"_a);
  m.def("proposals", proposals, "stream"_a, "margin"_a, "best"_a, "count"_a, "k"_a, "means"_a, "other_means"_a,
        "out"_a);
}
