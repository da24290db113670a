#include <nanobind/stl/tuple.h>

#include "loss/bytes/bytes.h"
#include "python.h"

namespace mnmt::bytes {
namespace {

using PyMachine = std::tuple<Isa, int>;
using PyMatrix = std::tuple<uintptr_t, Dtype, int64_t, int64_t, int64_t>;  // `Matrix`'s members
using PyHead = std::tuple<uintptr_t, uintptr_t, int64_t>;                  // `Head`'s

Machine machine_of(PyMachine given) { return {std::get<0>(given), std::get<1>(given)}; }

Matrix matrix_of(PyMatrix given) {
  const auto [data, dtype, count, width, stride] = given;
  return {data, dtype, count, width, stride};
}

// Of a matrix in float32.
Rows rows_of(PyMatrix given) {
  const Matrix matrix = matrix_of(given);
  return {At{matrix.data}, matrix.count, matrix.stride};
}

Head head_of(PyHead given) { return {At{std::get<0>(given)}, At{std::get<1>(given)}, std::get<2>(given)}; }

Tail tail_of(PyMatrix gradient, uintptr_t floor) { return {rows_of(gradient), At{floor}, matrix_of(gradient).width}; }

void init_layer(Layer* self, PyMatrix weight, uintptr_t bias, uintptr_t mean, uintptr_t centre, uintptr_t balance,
                uintptr_t panels, uintptr_t scales) {
  new (self) Layer{matrix_of(weight), At{bias}, At{mean}, At{centre}, At{balance}, At{panels}, At{scales}};
}

void py_round(const Layer& self, PyMachine machine) { round_layer(machine_of(machine), self); }

void py_logits(const Layer& self, PyMachine machine, PyMatrix hidden, PyMatrix out) {
  rounded_logits(machine_of(machine), self, rows_of(hidden), rows_of(out));
}

void py_exact(const Layer& self, PyMachine machine, PyMatrix hidden, PyHead head) {
  exact_logits(machine_of(machine), self, rows_of(hidden), head_of(head));
}

void py_hidden_gradient(const Layer& self, PyMachine machine, PyMatrix tail, uintptr_t floor, PyHead head,
                        PyMatrix out) {
  hidden_gradient(machine_of(machine), self, tail_of(tail, floor), head_of(head), rows_of(out));
}

void py_moments(PyMachine machine, PyMatrix matrix, uintptr_t mean, uintptr_t variance) {
  moments(machine_of(machine), matrix_of(matrix), At{mean}, At{variance});
}

void py_best(PyMachine machine, PyMatrix logits, uintptr_t target, int k, uintptr_t best) {
  best_classes(machine_of(machine), rows_of(logits), matrix_of(logits).width, At{target}, k, At{best});
}

void py_weight_tail(PyMachine machine, PyMatrix tail, uintptr_t floor, PyMatrix unit, uintptr_t norms, uintptr_t centre,
                    uintptr_t constant, uintptr_t out, bool add, uintptr_t sums) {
  const Centred hidden = {rows_of(unit), matrix_of(unit).width, At{norms}, At{centre}};
  const Rows total = {At{out}, matrix_of(tail).width, hidden.width};
  const decode::Finish finish = add ? decode::Finish::add : decode::Finish::store;
  weight_tail(machine_of(machine), tail_of(tail, floor), hidden, At{constant}, total, finish, At{sums});
}

void py_add_weight_head(PyMachine machine, PyHead head, PyMatrix hidden, PyMatrix out) {
  add_weight_head(machine_of(machine), head_of(head), rows_of(hidden), matrix_of(hidden).width, rows_of(out));
}

}  // namespace
}  // namespace mnmt::bytes

namespace mnmt {

void bind_loss_in_bytes(nb::module_& m) {
  using namespace bytes;
  m.attr("PANEL_HEADER_WORDS") = int(decode::kFirstWeightRow);
  nb::class_<Layer>(m, "ByteLayer")
      .def("__init__", init_layer)
      .def("round", py_round, without_gil)
      .def("logits", py_logits, without_gil)
      .def("exact", py_exact, without_gil)
      .def("hidden_gradient", py_hidden_gradient, without_gil);
  m.def("moments", py_moments, without_gil);
  m.def("best_classes", py_best, without_gil);
  m.def("weight_tail", py_weight_tail, without_gil);
  m.def("add_weight_head", py_add_weight_head, without_gil);
}

}  // namespace mnmt
