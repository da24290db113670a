// One side of a block, laid out for the tiles: in panels of a tile's rows, or of its columns. See `Tile` for the
// layout.
#pragma once

#include <vector>

#include "buffer.h"
#include "mining/tiles.h"

namespace mnmt {

// Any vectors [dim] of norm up to 1 give the right result, and the sides' means give the tightest bounds.
struct Centres {
  const float* x;  // μ
  const float* y;  // ν
};

// In a tile, x gives the rows and y the columns.
enum class Axis { rows, columns };

class Panels {
 public:
  // Floats need no centres.
  Panels(const MiningLoops& loops, int threads, const Side& side, int64_t dim, Axis axis, Numbers numbers,
         Centres centres);

  // Of the panel that begins with row `first` of the side, which is a multiple of the panel's width.
  const uint32_t* words(int64_t first) const { return words_.get() + first * steps_; }

  // Of the rows from `first` on. With floats, they are zero.
  Bound<const float*> bounds(int64_t first) const;
  // The mean norm and error.
  Bound<float> usual_bound() const;

 private:
  int64_t count_steps() const;
  // Row `index` of the side has every width_-th word from here.
  uint32_t* first_word(int64_t index) { return words_.get() + index / width_ * width_ * steps_ + index % width_; }

  void pack_floats(const float* row, int64_t index);
  Bound<float> round_to_bytes(const float* row, float* centred, int8_t* bytes) const;
  void pack_bound(const Bound<float>& bound, int64_t index);
  void pack_bytes(int8_t* bytes, int64_t index);

  const MiningLoops& loops_;
  const int64_t dim_;
  const Axis axis_;
  const Numbers numbers_;
  const TileLoop& loop_;
  const Centres centres_;
  const int width_;                   // rows of the side in a panel
  const int64_t stretch_;             // dimensions whose products of bytes add up in one go
  const int64_t steps_;               // words for each row of the side
  Buffer<uint32_t> words_;            // [panels, steps, width]
  Bound<std::vector<float>> bounds_;  // of each row of the panels
};

}  // namespace mnmt
