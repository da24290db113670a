// The optional Python module of the CUDA kernels.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>

#include "mining/cuda/mining.h"
#include "mining/addresses.h"

using namespace mnmt;

namespace {

using PyStream = std::tuple<int, uintptr_t>;

cuda::Stream on(PyStream stream) { return {std::get<0>(stream), std::get<1>(stream)}; }

}  // namespace

NB_MODULE(_cuda, m) {
  m.def("select_both_ways", [](PyStream stream, uintptr_t values, int64_t stride, uintptr_t x_bounds,
                               uintptr_t y_bounds, PySide x, PySide y, int64_t dim, int k) {
    const cuda::Tile tile{pointer<float>(values), stride, pointer<Bound<float>>(x_bounds),
                          pointer<Bound<float>>(y_bounds)};
    cuda::select_both_ways(on(stream), tile, side(x), side(y), dim, k);
  });
  m.def("float_tile",
        [](PyStream stream, uintptr_t x, int64_t rows, uintptr_t y, int64_t columns, int64_t dim, uintptr_t out) {
          cuda::float_tile(on(stream), pointer<float>(x), rows, pointer<float>(y), columns, dim, pointer<float>(out));
        });
  m.def("cosines", [](PyStream stream, uintptr_t x, uintptr_t y, int64_t dim, uintptr_t chosen, int64_t count,
                      int width, uintptr_t out) {
    cuda::cosines(on(stream), pointer<float>(x), pointer<float>(y), dim, pointer<int32_t>(chosen), count, width,
                  pointer<float>(out));
  });
  m.def("proposals", [](PyStream stream, int margin, uintptr_t best, int64_t count, int k, uintptr_t means,
                        uintptr_t other_means, uintptr_t out) {
    cuda::proposals(on(stream), Margin(margin), pointer<Key>(best), count, k, pointer<float>(means),
                    pointer<float>(other_means), pointer<Key>(out));
  });
}
