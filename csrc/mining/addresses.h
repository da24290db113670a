// How the Python modules receive tensors: as addresses, from callers in mnmt_kernels/mining/ that they trust.
#pragma once

#include <tuple>

#include "mining/select.h"

namespace mnmt {

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

using PySide = std::tuple<uintptr_t, uintptr_t, int64_t, int64_t>;

inline Side side(const PySide& fields) {
  const auto [rows, best, first, count] = fields;
  return {pointer<float>(rows), pointer<Key>(best), first, count};
}

}  // namespace mnmt
