#include "mining/search.h"

#include <algorithm>

#include "parallel.h"

namespace mnmt {
namespace {

// A band of rows stays in the L2 cache while panels of columns stream past it.
constexpr int64_t kBandBytes = 384 << 10;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Whole panels, and enough bands that threads seldom want the same one.
int64_t band_size(int64_t count, int64_t most, int width, int threads) {
  return divide_up(divide_up(count, std::max<int64_t>(divide_up(count, most), 4 * threads - 3)), width) * width;
}

// Appends base + the place of each set bit. Most words have few, and a branch for each would be mispredicted.
uint16_t* append_bits(uint16_t* out, uint64_t bits, int base) {
  for (int i = 0; i < 3; ++i) {
    *out = base + __builtin_ctzll(bits | uint64_t{1} << 63);
    out += bits != 0;
    bits &= bits - 1;
  }
  for (; bits; bits &= bits - 1) *out++ = base + __builtin_ctzll(bits);
  return out;
}

}  // namespace

Search::Search(Isa isa, int threads, const Side& x, const Side& y, int64_t dim, int k, Centres centres)
    : loops_(mining_loops(isa)),
      threads_(threads),
      rows_(x.count),
      columns_(y.count),
      dim_(dim),
      bounded_(centres.x),
      row_panels_(loops_, threads, x, dim, Axis::rows, centres),
      column_panels_(loops_, threads, y, dim, Axis::columns, centres),
      row_lists_(loops_, x, y, dim, k, bounded_),
      column_lists_(loops_, y, x, dim, k, bounded_),
      row_band_(band_size(rows_, std::clamp<int64_t>(kBandBytes / dim, 192, 1024), kTileRows, threads)),
      column_band_(band_size(columns_, 1024, loops_.tile_columns, threads)),
      row_locks_(divide_up(rows_, row_band_)),
      column_locks_(divide_up(columns_, column_band_)) {}

void Search::run(int64_t begin, int64_t end) {
  const int64_t row_bands = row_locks_.size(), column_bands = column_locks_.size();
  const int64_t fewer = std::min(row_bands, column_bands), more = std::max(row_bands, column_bands);
  parallel_for(end - begin, 1, threads_, [&](int64_t offset, int64_t) {
    // Along diagonals, so that tasks which run together share no band.
    const int64_t task = begin + offset, along = task % more, across = (along + task / more) % fewer;
    const int64_t i = row_bands == more ? along : across, j = row_bands == more ? across : along;
    const std::scoped_lock lock(row_locks_[i], column_locks_[j]);
    run_task(i * row_band_, j * column_band_);
  });
}

void Search::run_task(int64_t first_row, int64_t first_column) {
  const int64_t last_row = std::min(first_row + row_band_, rows_);
  const int64_t last_column = std::min(first_column + column_band_, columns_);
  Hits hits;
  for (int64_t column = first_column; column < last_column; column += loops_.tile_columns) {
    for (int64_t row = first_row; row < last_row; row += kTileRows) {
      const Tile tile{row_panels_.words(row),
                      column_panels_.words(column),
                      dim_,
                      reinterpret_cast<const Bound<float>*>(row_panels_.bounds(row)),
                      column_panels_.bounds(column),
                      row_lists_.floors(row),
                      column_lists_.floors(column)};
      if (bounded_) {
        if (loops_.byte_tile(tile, hits)) collect<true>(hits, row, column);
      } else if (loops_.float_tile(tile, hits)) {
        collect<false>(hits, row, column);
      }
    }
  }
}

template <bool kBounded>
void Search::collect(const Hits& hits, int64_t row, int64_t column) {
  const int rows = std::min<int64_t>(kTileRows, rows_ - row);
  const uint64_t real = ~uint64_t{0} >> (64 - std::min<int64_t>(64, columns_ - column));
  uint16_t places[kTileRows * kMaxTileColumns + 1];
  for (const Axis axis : {Axis::rows, Axis::columns}) {
    const bool for_rows = axis == Axis::rows;
    Shortlists& lists = for_rows ? row_lists_ : column_lists_;
    uint16_t* end = places;
    for (int r = 0; r < rows; ++r)
      end = append_bits(end, (for_rows ? hits.for_rows : hits.for_columns)[r] & real, r * kMaxTileColumns);
    for (const uint16_t* place = places; place < end; ++place) {
      const int64_t i = row + *place / kMaxTileColumns, j = column + *place % kMaxTileColumns;
      if constexpr (kBounded) {
        lists.add_bound(for_rows ? i : j, hits.values[*place], for_rows ? j : i);
      } else {
        lists.add_cosine(for_rows ? i : j, hits.values[*place], for_rows ? j : i);
      }
    }
  }
}

void Search::finish() {
  parallel_for(rows_ + columns_, 64, threads_, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) i < rows_ ? row_lists_.settle(i, 0) : column_lists_.settle(i - rows_, 0);
  });
}

}  // namespace mnmt
