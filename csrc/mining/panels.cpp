#include "mining/panels.h"

#include <algorithm>
#include <numeric>

#include "floats.h"
#include "mining/sizes.h"
#include "parallel.h"

namespace mnmt {
namespace {

// Whole panels of either axis, so that no two threads write to one.
constexpr int64_t kRowsPerTask = 3 * kMaxTileColumns;

// The word from which a column's sums start in one stretch. It cancels the `bias` that is added to the rows' bytes.
uint32_t against_bias(const int8_t* bytes, int64_t stretch, ByteFormat format) {
  if (!format.narrow) return -format.bias * std::accumulate(bytes, bytes + stretch, 0);
  int low = 0;   // of each word's first two bytes
  int high = 0;  // of its last two
  for (int64_t d = 0; d < stretch; d += kWordBytes) {
    low += bytes[d] + bytes[d + 1];
    high += bytes[d + 2] + bytes[d + 3];
  }
  return uint16_t(-format.bias * low) | (uint32_t(-format.bias * high) << 16);
}

float mean(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / values.size();
}

}  // namespace

Panels::Panels(const MiningLoops& loops, int threads, const Side& side, int64_t dim, Axis axis, Numbers numbers,
               Centres centres)
    : loops_(loops),
      dim_(dim),
      axis_(axis),
      numbers_(numbers),
      loop_(loops.tile(numbers)),
      centres_(centres),
      width_(axis == Axis::rows ? loop_.rows : loop_.columns),
      stretch_(loop_.format.narrow ? kRowAlignment : dim),
      steps_(count_steps()) {
  const int64_t padded = sizes::round_up(side.count, width_);
  words_ = allocate<uint32_t>(padded * steps_);
  for (std::vector<float>* field : {&bounds_.scale, &bounds_.offset, &bounds_.norm, &bounds_.error}) {
    field->resize(padded);
  }
  parallel_for(padded, kRowsPerTask, threads, [&](int64_t begin, int64_t end) {
    std::vector<float> centred(dim);
    std::vector<int8_t> bytes(dim);
    for (int64_t i = begin; i < end; ++i) {
      // The last panel is filled up with copies of the last row, whose hits the search ignores.
      const float* const row = side.rows + std::min(i, side.count - 1) * dim;
      if (numbers != Numbers::floats) {
        pack_bound(round_to_bytes(row, centred.data(), bytes.data()), i);
        pack_bytes(bytes.data(), i);
      } else {
        pack_floats(row, i);
      }
    }
  });
}

Bound<const float*> Panels::bounds(int64_t first) const {
  return {&bounds_.scale[first], &bounds_.offset[first], &bounds_.norm[first], &bounds_.error[first]};
}

Bound<float> Panels::usual_bound() const {
  return {/*scale=*/0, /*offset=*/0, /*norm=*/mean(bounds_.norm), /*error=*/mean(bounds_.error)};
}

int64_t Panels::count_steps() const {
  if (numbers_ == Numbers::floats) return dim_;
  const int64_t steps_of_starting_sums = axis_ == Axis::columns ? dim_ / stretch_ : 0;
  return dim_ / kWordBytes + steps_of_starting_sums;
}

void Panels::pack_floats(const float* row, int64_t index) {
  const int64_t stride = width_;  // a local, which no store through `word` can change
  uint32_t* word = first_word(index);
  for (int chain = 0; chain < kChains; ++chain) {
    for (int64_t d = chain; d < dim_; d += kChains) {
      *word = bit_cast<uint32_t>(row[d]);
      word += stride;
    }
  }
}

// Fills `centred` and `bytes`, each [dim], and gives the row's whole bound.
Bound<float> Panels::round_to_bytes(const float* row, float* centred, int8_t* bytes) const {
  const int32_t only_row = 0;  // a centre is a matrix of one row
  const float* const centre = axis_ == Axis::rows ? centres_.x : centres_.y;
  std::transform(row, row + dim_, centre, centred, std::minus<float>());
  float offset;
  if (axis_ == Axis::rows) {
    loops_.cosines(row, centres_.y, dim_, &only_row, 1, &offset);  // x·ν
  } else {
    loops_.cosines(centred, centres_.x, dim_, &only_row, 1, &offset);  // μ·b
  }
  Bound<float> bound = loop_.quantize(centred, dim_, bytes);
  bound.offset = offset + rounding_slack(dim_);
  return bound;
}

void Panels::pack_bound(const Bound<float>& bound, int64_t index) {
  bounds_.scale[index] = bound.scale;
  bounds_.offset[index] = bound.offset;
  bounds_.norm[index] = bound.norm;
  bounds_.error[index] = bound.error;
}

// It may overwrite `bytes` [dim].
void Panels::pack_bytes(int8_t* bytes, int64_t index) {
  // Locals, which no store through `bytes` or `word` can change.
  const int64_t stride = width_;
  const int64_t stretch = stretch_;
  const int bias = loop_.format.bias;
  int8_t* const end = bytes + dim_;

  uint32_t* word = first_word(index);
  for (int8_t* start = bytes; start < end; start += stretch) {
    if (axis_ == Axis::columns) {
      *word = against_bias(start, stretch, loop_.format);
      word += stride;
    } else {
      for (int64_t d = 0; d < stretch; ++d) start[d] = int8_t(start[d] + bias);  // the tiles read it as unsigned
    }
    for (int64_t d = 0; d < stretch; d += kWordBytes) {
      std::memcpy(word, start + d, kWordBytes);
      word += stride;
    }
  }
}

}  // namespace mnmt
