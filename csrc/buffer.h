// Large buffers. Faults on fresh 4 KiB pages can cost more than all the arithmetic, so they get huge pages.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace mnmt {

// The kernel may refuse; that is only slower.
inline void advise_huge_pages([[maybe_unused]] uintptr_t data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  const uintptr_t page = sysconf(_SC_PAGESIZE), begin = (data + page - 1) / page * page;
  if (begin < data + bytes)
    madvise(reinterpret_cast<void*>(begin), (data + bytes - begin) / page * page, MADV_HUGEPAGE);
#endif
}

struct Free {
  void operator()(void* data) const { std::free(data); }
};

template <class T>
using Buffer = std::unique_ptr<T[], Free>;

// Uninitialised, and aligned to a cache line.
template <class T>
Buffer<T> allocate(size_t count) {
  const size_t bytes = count * sizeof(T) / 64 * 64 + 64;
  void* data = std::aligned_alloc(64, bytes);
  if (!data) throw std::bad_alloc();
  if (bytes >= 4 << 20) advise_huge_pages(reinterpret_cast<uintptr_t>(data), bytes);
  return Buffer<T>(static_cast<T*>(data));
}

}  // namespace mnmt
