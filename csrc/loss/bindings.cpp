#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include "loss/loss.h"
#include "python.h"

namespace mnmt {
namespace {

using PyView = std::tuple<uintptr_t, int64_t, int64_t, int64_t>;
using PyShape = std::tuple<int64_t, int64_t, int64_t>;
using PyTerms = std::tuple<double, double, double, double, double>;

View view(const PyView& v) {
  return std::apply([](auto... fields) { return View{fields...}; }, v);
}

void init_problem(Problem* self, Isa isa, int threads, Dtype dtype, PyShape shape, PyView a, PyView b, uintptr_t target,
                  PyTerms terms, unsigned work) {
  const auto [outer, inner, vocab] = shape;
  const auto [w0, w1, k0, k1, smoothing] = terms;
  new (self) Problem{isa,
                     threads,
                     dtype,
                     outer * inner,
                     inner,
                     vocab,
                     view(a),
                     view(b),
                     reinterpret_cast<const int64_t*>(target),
                     {w0, w1, k0, k1, smoothing},
                     work};
}

}  // namespace

void bind_loss(nb::module_& m) {
  nb::class_<Problem>(m, "Problem")
      .def("__init__", init_problem)
      .def(
          "forward",
          [](const Problem& self, std::optional<int64_t> ignore_index, uintptr_t loss, uintptr_t saved) {
            loss_forward(self, ignore_index, reinterpret_cast<float*>(loss), reinterpret_cast<Saved*>(saved));
          },
          nb::arg("ignore_index").none(), nb::arg("loss"), nb::arg("saved"), without_gil)
      .def(
          "backward",
          [](const Problem& self, uintptr_t saved, uintptr_t upstream, PyView grad_a, PyView grad_b) {
            loss_backward(self, reinterpret_cast<const Saved*>(saved), reinterpret_cast<const float*>(upstream),
                          view(grad_a), view(grad_b));
          },
          without_gil)
      .def(
          "fused",
          [](const Problem& self, std::optional<int64_t> ignore_index, uintptr_t upstream, uintptr_t loss,
             uintptr_t saved, bool write_a, bool write_b) {
            loss_fused(self, ignore_index, reinterpret_cast<const float*>(upstream), reinterpret_cast<float*>(loss),
                       reinterpret_cast<Saved*>(saved), write_a ? self.a : View{}, write_b ? self.b : View{});
          },
          nb::arg("ignore_index").none(), nb::arg("upstream"), nb::arg("loss"), nb::arg("saved"), nb::arg("write_a"),
          nb::arg("write_b"), without_gil);
}

}  // namespace mnmt
