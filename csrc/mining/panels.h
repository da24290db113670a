// One side of a block, laid out for the tiles: in panels of a tile's rows, or of its columns.
#pragma once

#include <vector>

#include "buffer.h"
#include "mining/tiles.h"

namespace mnmt {

// The centres of x's rows and of y's. Any vectors of norm up to 1 are right; the means give the tightest bounds.
struct Centres {
  const float *x, *y;
};

enum class Axis { rows, columns };

class Panels {
 public:
  // Of bytes if there are centres, and otherwise of floats.
  Panels(const MiningLoops& loops, int threads, const Side& side, int64_t dim, Axis axis, Centres centres);

  // `first` is a multiple of `width`.
  const uint32_t* words(int64_t first) const { return words_.get() + first * steps_; }
  const float* bounds(int64_t first) const { return bounds_.data() + first * 4; }

  const int width;

 private:
  void pack_floats(const float* row, int64_t index);
  void pack_bytes(const float* row, int64_t index, float* centred, int8_t* bytes);
  uint32_t* first_word(int64_t index) { return words_.get() + index / width * width * steps_ + index % width; }

  const MiningLoops& loops_;
  const int64_t dim_;
  const Axis axis_;
  const Centres centres_;
  const int64_t stretch_, steps_;
  Buffer<uint32_t> words_;
  std::vector<float> bounds_;
};

}  // namespace mnmt
