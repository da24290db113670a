#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "decode/search.h"
#include "python.h"

namespace mnmt::decode {
namespace {

// Lets Ctrl-C through. It takes the GIL only now and then, since another thread may be slow to give that up.
class SignalPoll {
 public:
  void operator()() {
    if (Clock::now() - last_ < std::chrono::milliseconds(200)) return;
    last_ = Clock::now();
    const nb::gil_scoped_acquire with_gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_ = Clock::now();
};

void bind_linear(nb::module_& m) {
  const auto init = [](Linear* self, Isa isa, int threads, uintptr_t weight, uintptr_t bias, int64_t outputs,
                       int64_t inputs, bool is_int8) {
    new (self) Linear(isa, threads, PlainLinear{At{weight}, At{bias}, outputs, inputs}, is_int8);
  };
  const auto multiply = [](const Linear& self, int threads, int64_t rows, uintptr_t inputs, int64_t inputs_stride,
                           uintptr_t out, int64_t out_stride) {
    Room room;
    const Rows prepared = self.prepare(Rows{At{inputs}, rows, inputs_stride}, room, threads);
    self.multiply(prepared, Rows{At{out}, rows, out_stride}, Finish::store, threads);
  };
  nb::class_<Linear>(m, "PackedLinear")
      .def("__init__", init, "isa"_a, "threads"_a, "weight"_a, "bias"_a, "outputs"_a, "inputs"_a, "is_int8"_a)
      .def("multiply", multiply, "threads"_a, "rows"_a, "inputs"_a, "inputs_stride"_a, "out"_a, "out_stride"_a,
           without_gil);
}

void bind_network(nb::module_& m) {
  const auto init_norm = [](Norm* self, uintptr_t gain, uintptr_t shift) { new (self) Norm{At{gain}, At{shift}}; };
  nb::class_<Norm>(m, "PackedNorm").def("__init__", init_norm, "gain"_a, "shift"_a);
  nb::class_<AttentionBlock>(m, "PackedAttention")
      .def(nb::init<Norm, Linear, Linear, Linear, bool>(), "norm"_a, "query"_a, "key_value"_a, "out"_a,
           "has_residual"_a);
  nb::class_<FeedForwardBlock>(m, "PackedFeedForward").def(nb::init<Norm, Linear, Linear>(), "norm"_a, "up"_a, "out"_a);
  nb::class_<Layer>(m, "PackedLayer")
      .def(nb::init<AttentionBlock, std::optional<AttentionBlock>, FeedForwardBlock>(), "attention"_a, "cross"_a.none(),
           "ffn"_a);

  const auto init_stack = [](Stack* self, uintptr_t positions, Norm first_norm, std::vector<Layer> layers,
                             Norm last_norm) { new (self) Stack{At{positions}, first_norm, layers, last_norm}; };
  nb::class_<Stack>(m, "PackedStack")
      .def("__init__", init_stack, "positions"_a, "first_norm"_a, "layers"_a, "last_norm"_a);

  nb::enum_<Activation>(m, "Activation")
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("swish", Activation::swish);
  const auto init = [](Network* self, Isa isa, int64_t width, int64_t heads, bool is_post_norm, Activation activation,
                       uintptr_t embedding, float scale, Stack encoder, Stack decoder, Linear output) {
    new (self) Network{isa, width, heads, is_post_norm, activation, At{embedding}, scale, encoder, decoder, output};
  };
  nb::class_<Network>(m, "PackedNetwork")
      .def("__init__", init, "isa"_a, "width"_a, "heads"_a, "is_post_norm"_a, "activation"_a, "embedding"_a,
           "embedding_scale"_a, "encoder"_a, "decoder"_a, "output"_a)
      .def("search", search, "batch"_a, "rules"_a, "limits"_a, "keys"_a, without_gil)
      .def("score", score, "batch"_a, "targets"_a, without_gil);
}

void bind_search(nb::module_& m) {
  const auto init_batch = [](Batch* self, int threads, std::vector<Tokens> sources, Tokens prefix, Tokens banned) {
    new (self) Batch{threads, std::move(sources), std::move(prefix), std::move(banned), SignalPoll{}};
  };
  nb::class_<Batch>(m, "SearchBatch").def("__init__", init_batch, "threads"_a, "sources"_a, "prefix"_a, "banned"_a);
  nb::class_<Sampling>(m, "SearchSampling")
      .def(nb::init<float, int64_t, float>(), "temperature"_a, "top_k"_a, "top_p"_a);
  nb::class_<Rules>(m, "SearchRules")
      .def(nb::init<int64_t, int64_t, int64_t, double, int64_t, std::optional<Sampling>>(), "end"_a, "beam"_a, "keep"_a,
           "length_penalty"_a, "no_repeat"_a, "sampling"_a.none());
  nb::class_<Ended>(m, "SearchEnded")
      .def_ro("tokens", &Ended::tokens)
      .def_ro("log_prob", &Ended::log_prob)
      .def_ro("score", &Ended::score);
  nb::class_<Found>(m, "SearchFound").def_ro("hypotheses", &Found::hypotheses).def_ro("is_cut", &Found::is_cut);
}

}  // namespace
}  // namespace mnmt::decode

namespace mnmt {

void bind_decode(nb::module_& m) {
  decode::bind_linear(m);
  decode::bind_search(m);
  decode::bind_network(m);
}

}  // namespace mnmt
