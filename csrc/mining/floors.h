// For each row of one side, its floor: the value below which a pair is no candidate for its neighbour.
//
// A floor that rose only with true cosines would need many of them, most for pairs that are overtaken later. So it
// also rises with guesses, which come from the tiles at no cost and are nearly always a little below the true cosine.
// That is checked at the end. If a row's k-th true cosine reaches its floor, no pair that was dropped could have been
// its neighbour. Any other row is in doubt, and is searched again without guesses.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "mining/sizes.h"
#include "mining/tiles.h"

namespace mnmt {

// A `row` counts within the side's block.
class Floors {
 public:
  Floors(const Side& side, int k)
      : side_(side),
        k_(k),
        fours_(sizes::divide_up(k, 4)),
        floors_(side.count + kMaxTileColumns, INFINITY),  // the last tile reads a whole panel's floors
        guesses_(side.count * fours_, Four{} - INFINITY) {
    for (int64_t row = 0; row < side.count; ++row) floors_[row] = kth_cosine(row);
  }

  const float* from(int64_t row) const { return floors_.data() + row; }

  // Each pair may be guessed once.
  void add_guess(int64_t row, float guess) {
    if (guess <= floors_[row]) return;
    Four* const greatest = &guesses_[row * fours_];
    const Four offered = guess - Four{};
    float above = INFINITY;
    for (int i = 0; i < fours_; ++i) {
      const Four old = greatest[i];
      const Four moved_down{above, old[0], old[1], old[2]};
      const Four entering = moved_down < offered ? moved_down : offered;
      greatest[i] = old > entering ? old : entering;
      above = old[3];
    }
    raise(row, greatest[fours_ - 1][(k_ - 1) & 3]);
  }

  // `index` counts in the other side's corpus.
  void add_cosine(int64_t row, float cosine, int64_t index) {
    if (cosine < floors_[row]) return;
    offer(side_.best + row * k_, k_, make_key(cosine, index));
    raise(row, kth_cosine(row));
  }

  // Once every candidate is rescored: lowers the floors of the rows in doubt to their k-th cosines, and puts all others
  // out of reach. Tells whether there is any such row.
  bool keep_rows_in_doubt() {
    bool any = false;
    for (int64_t row = 0; row < side_.count; ++row) {
      const bool in_doubt = kth_cosine(row) < floors_[row];
      floors_[row] = in_doubt ? kth_cosine(row) : INFINITY;
      any |= in_doubt;
    }
    return any;
  }

  bool any_in_reach(int64_t first, int count) const {
    return std::any_of(from(first), from(first + count), [](float floor) { return floor < INFINITY; });
  }

 private:
  typedef float Four __attribute__((vector_size(16)));

  float kth_cosine(int64_t row) const { return score_of(side_.best[row * k_ + k_ - 1]); }
  void raise(int64_t row, float value) { floors_[row] = floors_[row] > value ? floors_[row] : value; }

  const Side side_;
  const int k_;
  const int fours_;
  std::vector<float> floors_;  // [side.count], and then padding
  std::vector<Four> guesses_;  // [side.count, fours]: each row's greatest guesses, greatest first
};

}  // namespace mnmt
