// The Python module. Each operation adds its own names, in its folder's bindings.cpp.
#include <nanobind/stl/vector.h>

#include "buffer.h"
#include "floats.h"
#include "isa.h"
#include "python.h"

using namespace mnmt;

namespace mnmt {
void bind_add_norm(nb::module_& m);
void bind_attention(nb::module_& m);
void bind_best(nb::module_& m);
void bind_decode(nb::module_& m);
void bind_loss(nb::module_& m);
void bind_loss_in_bytes(nb::module_& m);
void bind_matmul(nb::module_& m);
void bind_mining(nb::module_& m);
}  // namespace mnmt

NB_MODULE(_native, m) {
  nb::enum_<Isa>(m, "Isa")
      .value("avx512_vnni", Isa::avx512_vnni)
      .value("avx512", Isa::avx512)
      .value("avx2", Isa::avx2)
      .value("portable", Isa::portable);
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16);
  m.def("supported_isas", supported_isas);
  m.def("is_amd", is_amd);
  m.def("advise_huge_pages", advise_huge_pages);

  bind_add_norm(m);
  bind_attention(m);
  bind_best(m);
  bind_decode(m);
  bind_loss(m);
  bind_loss_in_bytes(m);
  bind_matmul(m);
  bind_mining(m);
}
