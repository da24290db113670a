#include "mining/panels.h"

#include <algorithm>

#include "floats.h"
#include "parallel.h"

namespace mnmt {

Panels::Panels(const MiningLoops& loops, int threads, const Side& side, int64_t dim, Axis axis, Centres centres)
    : width(axis == Axis::rows ? kTileRows : loops.tile_columns),
      loops_(loops),
      dim_(dim),
      axis_(axis),
      centres_(centres),
      stretch_(loops.bytes.narrow ? kRowAlignment : dim),
      steps_(centres.x ? dim / 4 + (axis == Axis::columns ? dim / stretch_ : 0) : dim) {
  const int64_t padded = (side.count + width - 1) / width * width;
  words_ = allocate<uint32_t>(padded * steps_);
  bounds_.resize(padded * 4);
  parallel_for(padded, 3 * kMaxTileColumns, threads, [&](int64_t begin, int64_t end) {
    std::vector<float> centred(dim);
    std::vector<int8_t> bytes(dim);
    for (int64_t i = begin; i < end; ++i) {
      const float* row = side.rows + std::min(i, side.count - 1) * dim;  // the search masks the padding
      centres.x ? pack_bytes(row, i, centred.data(), bytes.data()) : pack_floats(row, i);
    }
  });
}

void Panels::pack_floats(const float* row, int64_t index) {
  uint32_t* word = first_word(index);
  const int64_t stride = width;
  for (int chain = 0; chain < kChains; ++chain)
    for (int64_t d = chain; d < dim_; d += kChains, word += stride) *word = bit_cast<uint32_t>(row[d]);
}

void Panels::pack_bytes(const float* row, int64_t index, float* centred, int8_t* bytes) {
  const bool is_row = axis_ == Axis::rows;
  Bound<float> bound = loops_.quantize(row, is_row ? centres_.x : centres_.y, dim_, centred, bytes);
  const int32_t only = 0;
  loops_.cosines(is_row ? row : centred, is_row ? centres_.y : centres_.x, dim_, &only, 1, &bound.offset);
  bound.offset += rounding_slack(dim_);
  const int lanes = is_row ? 1 : loops_.lanes;
  float* const fields = &bounds_[index / lanes * lanes * 4 + index % lanes];
  fields[0] = bound.scale, fields[lanes] = bound.offset, fields[2 * lanes] = bound.norm,
  fields[3 * lanes] = bound.error;

  const int64_t stride = width, stretch = stretch_;
  const int limit = loops_.bytes.limit;
  uint32_t* word = first_word(index);
  for (int8_t *start = bytes, *const end = bytes + dim_; start < end; start += stretch) {
    if (is_row) {
      for (int64_t d = 0; d < stretch; ++d) start[d] = int8_t(start[d] + limit);
    } else {
      int low = 0, high = 0;
      for (int64_t d = 0; d < stretch; d += 4) low += start[d] + start[d + 1], high += start[d + 2] + start[d + 3];
      *word = loops_.bytes.narrow ? uint16_t(-limit * low) | uint32_t(-limit * high) << 16 : -limit * (low + high);
      word += stride;
    }
    for (int64_t d = 0; d < stretch; d += 4, word += stride) std::memcpy(word, start + d, 4);
  }
}

}  // namespace mnmt
