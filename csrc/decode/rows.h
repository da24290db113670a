// The decoder's matrices, and what it does to one row at a time. row_loops.h has the vector loops.
#pragma once

#include <cstdint>
#include <vector>

#include "buffer.h"
#include "isa.h"

namespace mnmt::decode {

inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Consecutive items.
struct Part {
  int64_t first;
  int64_t count;
};

// One of `parts` parts of `total` items. Their sizes differ by one at most.
inline Part equal_part(int64_t total, int64_t number, int64_t parts) {
  const int64_t first = total * number / parts;
  return {first, total * (number + 1) / parts - first};
}

// A matrix of floats that belongs to someone else. Each row has room for whole steps of any instruction set.
struct Rows {
  float* data;
  int64_t count;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }

  Rows part(Part rows) const { return {data + rows.first * stride, rows.count, stride}; }

  // The same rows, from this column on.
  Rows from_column(int64_t column) const { return {data + column, count, stride}; }
};

inline int64_t stride_for(int64_t width) {
  constexpr int kCacheLine = 16;  // floats. Rows that lie a power of two apart would evict each other
  return padded_to_any_step(width) + kCacheLine;
}

// Memory for a matrix whose size changes from step to step. It only grows.
class Room {
 public:
  // What the rows held before is lost.
  Rows rows(int64_t count, int64_t width) {
    const int64_t stride = stride_for(width);
    if (count * stride > capacity_) {
      data_ = allocate<float>(count * stride);
      capacity_ = count * stride;
    }
    return {data_.get(), count, stride};
  }

 private:
  Buffer<float> data_;
  int64_t capacity_ = 0;
};

// Memory for one matrix after another, each of which stays where it is. It is taken for several at a time, so that a
// large model's is in huge pages.
class Arena {
 public:
  Rows rows(int64_t count, int64_t width) {
    constexpr int kMatricesInAChunk = 8;
    const int64_t stride = stride_for(width);
    const int64_t size = count * stride;
    while (current_ < chunks_.size() && used_ + size > chunks_[current_].capacity) {
      ++current_;
      used_ = 0;
    }
    if (current_ == chunks_.size())
      chunks_.push_back({allocate<float>(kMatricesInAChunk * size), kMatricesInAChunk * size});
    float* data = chunks_[current_].data.get() + used_;
    used_ += size;
    return {data, count, stride};
  }

  // Gives up every matrix, and keeps the memory.
  void clear() {
    current_ = 0;
    used_ = 0;
  }

 private:
  struct Chunk {
    Buffer<float> data;
    int64_t capacity;
  };

  std::vector<Chunk> chunks_;
  size_t current_ = 0;
  int64_t used_ = 0;  // floats of the current chunk
};

struct Heads {
  int64_t count;
  int64_t size;
};

// What one query attends to. Key j is at rows[j] + offset, and its value follows it, a width later.
struct Keys {
  const float* const* rows;
  int64_t count;
  int64_t offset;
};

// How a token is drawn. kernels/mnmt_kernels/decode/sampling.py has the formulas.
struct Sampling {
  float temperature;
  int64_t top_k;  // 0: no such limit
  float top_p;
};

struct RowLoops {
  // Layer norm. `out` may be `row`.
  void (*normalize)(const float* row, int64_t width, const float* gain, const float* shift, float* out);
  // These two work in place.
  void (*gelu)(float* row, int64_t width);
  void (*swish)(float* row, int64_t width);
  // `scratch` has room for padded_to_any_step(keys.count) floats for each head.
  void (*attend)(Heads, const float* query, Keys, float* scratch, float* out);
  // Draws a column, or gives -1 if none has a finite logit. `scratch` has room for the row, in whole steps.
  int64_t (*draw)(const float* logits, int64_t count, Sampling, uint32_t key, uint32_t step, float* scratch);
};

// clang-format off
namespace avx512   { RowLoops row_loops(); }
namespace avx2     { RowLoops row_loops(); }
namespace portable { RowLoops row_loops(); }
// clang-format on

}  // namespace mnmt::decode
