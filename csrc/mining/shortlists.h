// For each row of one side, the candidates that its bounds could not rule out.
//
// Most candidates are overtaken later, so none is rescored as it arrives. When a list fills, its k most promising
// are. That raises the row's floor, its k-th best cosine, and whatever cannot reach the floor is dropped.
#pragma once

#include <vector>

#include "buffer.h"
#include "mining/tiles.h"

namespace mnmt {

struct Candidate {
  float upper;
  int32_t index;  // in the other side
};

inline int shortlist_capacity(int k) { return 40 + 8 * k; }

class Shortlists {
 public:
  // With `bounded` false, values are cosines already and no lists are kept.
  Shortlists(const MiningLoops& loops, const Side& own, const Side& other, int64_t dim, int k, bool bounded);

  const float* floors(int64_t first) const { return floors_.data() + first; }

  void add_bound(int64_t row, float upper, int32_t index) {
    candidates_[row * capacity_ + sizes_[row]] = {upper, index};
    if (++sizes_[row] == capacity_) settle(row, capacity_ * 3 / 4);
  }

  void add_cosine(int64_t row, float cosine, int32_t index) {
    Key* const best = own_.best + row * k_;
    offer(best, k_, make_key(cosine, other_.first + index));
    floors_[row] = score_of(best[k_ - 1]);
  }

  // Leaves at most `keep` candidates in the list.
  void settle(int64_t row, int keep);

 private:
  void rescore(int64_t row, const Candidate* candidates, int count);

  const MiningLoops& loops_;
  const Side own_, other_;
  const int64_t dim_;
  const int k_, capacity_;
  std::vector<float> floors_;
  std::vector<int> sizes_;
  Buffer<Candidate> candidates_;
};

}  // namespace mnmt
