#include "add_norm/add_norm.h"
#include "python.h"

namespace mnmt {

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

}  // namespace mnmt
