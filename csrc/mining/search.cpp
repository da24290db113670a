#include "mining/search.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "mining/sizes.h"
#include "parallel.h"

namespace mnmt {
namespace {

// A band of rows stays in the L2 cache while panels of columns stream past it.
constexpr int64_t kBandBytes = 384 << 10;
constexpr int64_t kShortestFullBand = 192;
constexpr int64_t kLongestBand = 1024;

constexpr int kLineWords = 16;  // in a cache line
constexpr int kLinesAhead = 8;  // that are fetched beside each tile

// Tiles add hits until there are this many, so that collecting them is one long loop.
constexpr int kEnoughHits = 24;
constexpr int kHitsRoom = kEnoughHits + kMaxTileVectors;

// A running task holds up to this many candidates, and then what one collection adds.
constexpr int64_t kMostFresh = 1 << 16;
constexpr int64_t kFreshRoom = kMostFresh + kHitsRoom * kMaxLanes;

// Shortlists are rescored in squares of this many bands, whose unit rows stay in the last cache.
constexpr int64_t kSquareBands = 3;

int64_t longest_row_band(int64_t dim) { return std::clamp(kBandBytes / dim, kShortestFullBand, kLongestBand); }

// Whole panels of `width`, in enough bands that threads seldom want the same one.
int64_t band_size(int64_t count, int64_t longest, int width, int threads) {
  const int64_t bands = std::max<int64_t>(sizes::divide_up(count, longest), 4 * threads - 3);
  return sizes::round_up(sizes::divide_up(count, bands), width);
}

struct Cell {
  int64_t row;
  int64_t column;
};

// Numbers the cells of a grid along its diagonals, so that those which run together share no row or column.
Cell along_diagonals(int64_t number, int64_t rows, int64_t columns) {
  const int64_t fewer = std::min(rows, columns);
  const int64_t more = std::max(rows, columns);
  const int64_t along = number % more;
  const int64_t across = (along + number / more) % fewer;
  return rows == more ? Cell{along, across} : Cell{across, along};
}

// Calls body(place, value) for each lane that hit. It is one loop, as an inner one would be mispredicted.
template <class Body>
void for_each_lane(const Hit* hit, Hit* end, const Body& body) {
  end->lanes = 0;
  uint32_t lanes = hit->lanes;
  while (hit < end) {
    const int lane = __builtin_ctz(lanes);
    body(Place{hit->place.row, uint16_t(hit->place.column + lane)}, hit->values[lane]);
    lanes &= lanes - 1;  // clears the lowest set bit
    const uint32_t moves_on = lanes == 0 ? 1 : 0;
    hit += moves_on;
    lanes |= hit->lanes & -moves_on;
  }
}

// Moves the wanted ones to the front, and returns their end. Each is copied, as a branch would be mispredicted.
template <class Wanted>
Candidate* keep_if(Candidate* begin, Candidate* end, const Wanted& wanted) {
  Candidate* kept = begin;
  for (; begin < end; ++begin) {
    const Candidate candidate = *begin;
    *kept = candidate;
    kept += wanted(candidate) ? 1 : 0;
  }
  return kept;
}

}  // namespace

Search::Search(Isa isa, int threads, const Side& x, const Side& y, int64_t dim, int k, const SearchSettings& settings)
    : loops_(mining_loops(isa)),
      loop_(loops_.tile(settings.numbers)),
      threads_(threads),
      x_(x),
      y_(y),
      dim_(dim),
      settings_(settings),
      row_panels_(loops_, threads, x, dim, Axis::rows, settings.numbers, settings.centres),
      column_panels_(loops_, threads, y, dim, Axis::columns, settings.numbers, settings.centres),
      row_floors_(x, k),
      column_floors_(y, k),
      row_band_(band_size(x.count, longest_row_band(dim), loop_.rows, threads)),
      column_band_(band_size(y.count, kLongestBand, loop_.columns, threads)),
      row_locks_(sizes::divide_up(x.count, row_band_)),
      column_locks_(sizes::divide_up(y.count, column_band_)),
      shortlists_(tasks()),
      shorten_at_(settings.room / 4) {}

Search::Task Search::task_at(int64_t row_band, int64_t column_band) {
  return {/*first_row=*/row_band * row_band_, /*first_column=*/column_band * column_band_,
          /*waiting=*/shortlists_[row_band * column_locks_.size() + column_band], row_locks_[row_band],
          column_locks_[column_band]};
}

void Search::run(int64_t begin, int64_t end) {
  const Buffer<Candidate> fresh = allocate<Candidate>(threads_ * kFreshRoom);
  std::atomic<int64_t> next{begin};
  while (next < end) {
    // Shortening reads every floor, so the threads stop for it.
    parallel_for(threads_, 1, threads_, [&](int64_t thread, int64_t) {
      while (waiting_ <= shorten_at_) {
        const int64_t number = next++;
        if (number >= end) return;
        const Cell bands = along_diagonals(number, row_locks_.size(), column_locks_.size());
        run_task(task_at(bands.row, bands.column), &fresh[thread * kFreshRoom]);
      }
    });
    if (waiting_ <= shorten_at_) continue;
    shorten_shortlists();
    if (waiting_ > settings_.room / 2) rescore_shortlists(/*lead=*/0);
    shorten_at_ = std::clamp(2 * waiting_, settings_.room / 4, settings_.room * 3 / 4);
  }
}

bool Search::finish() {
  // The floors are guesses, and so a little low. The candidates that only just reach them go last, and most are
  // overtaken by then.
  const float usual_error = error_bound(row_panels_.usual_bound(), column_panels_.usual_bound());
  rescore_shortlists(/*lead=*/settings_.caution * usual_error);
  rescore_shortlists(/*lead=*/0);
  if (second_pass_) return true;
  second_pass_ = true;
  const bool rows_in_doubt = row_floors_.keep_rows_in_doubt();
  const bool columns_in_doubt = column_floors_.keep_rows_in_doubt();
  return !rows_in_doubt && !columns_in_doubt;
}

// `fresh` [kFreshRoom] is the thread's own.
void Search::run_task(const Task& task, Candidate* const fresh) {
  const std::scoped_lock lock(task.row_lock, task.column_lock);
  const int rows = std::min(row_band_, x_.count - task.first_row);
  const int columns = std::min(column_band_, y_.count - task.first_column);
  Tile tile = bands_of(task);
  Hit hits[kHitsRoom];
  Hit* hits_end = hits;
  Candidate* fresh_end = fresh;

  const auto collect = [&] {
    Hit* const end = std::exchange(hits_end, hits);
    if (settings_.numbers == Numbers::floats) return collect_cosines(task, hits, end);
    fresh_end = collect_candidates(task, tile, hits, end, fresh_end);
    if (fresh_end - fresh < kMostFresh) return;
    fresh_end = drop_overtaken(task, fresh, fresh_end);
    if (fresh_end - fresh < kMostFresh * 3 / 4) return;
    rescore(task, fresh, fresh_end);
    fresh_end = fresh;
  };

  for (int column = 0; column < columns; column += loop_.columns) {
    const bool whole_panel = !second_pass_ || column_floors_.any_in_reach(task.first_column + column, loop_.columns);
    tile.columns = column_panels_.words(task.first_column + column);
    // The next panel is fetched a few lines at a time, or its first tile would wait for all of it.
    const uint32_t* ahead = column_panels_.words(task.first_column + column + loop_.columns);
    const uint32_t* const ahead_end = column + loop_.columns < columns ? ahead + (ahead - tile.columns) : ahead;
    for (int row = 0; row < rows; row += loop_.rows) {
      for (int line = 0; line < kLinesAhead && ahead < ahead_end; ++line, ahead += kLineWords) {
        __builtin_prefetch(ahead, /*for_writing=*/0, /*locality=*/2);
      }
      if (!whole_panel && !row_floors_.any_in_reach(task.first_row + row, loop_.rows)) continue;
      tile.rows = row_panels_.words(task.first_row + row);
      tile.corner = Place{uint16_t(row), uint16_t(column)};
      hits_end = loop_.add_hits(tile, hits_end);
      if (hits_end - hits >= kEnoughHits) collect();
    }
  }
  collect();

  fresh_end = drop_overtaken(task, fresh, fresh_end);
  const int64_t count = fresh_end - fresh;
  if ((waiting_ += count) <= settings_.room) {
    task.waiting.assign(fresh, fresh_end);
  } else {
    waiting_ -= count;
    rescore(task, fresh, fresh_end);
  }
}

// What all the task's tiles share.
Tile Search::bands_of(const Task& task) const {
  Tile tile{};
  tile.dim = dim_;
  tile.row_bounds = row_panels_.bounds(task.first_row);
  tile.column_bounds = column_panels_.bounds(task.first_column);
  tile.row_floors = row_floors_.from(task.first_row);
  tile.column_floors = column_floors_.from(task.first_column);
  return tile;
}

void Search::collect_cosines(const Task& task, const Hit* begin, Hit* end) {
  for_each_lane(begin, end, [&](Place place, float cosine) {
    const int64_t row = task.first_row + place.row;
    const int64_t column = task.first_column + place.column;
    const bool is_padding = row >= x_.count || column >= y_.count;
    if (!is_padding) add_cosine(row, column, cosine);
  });
}

// Raises the floors with a guess for each hit, and appends it to `out`. Returns the new end.
Candidate* Search::collect_candidates(const Task& task, const Tile& tile, const Hit* begin, Hit* end, Candidate* out) {
  // From an upper bound down to the rounded product, and then some more.
  const float errors_down = 1 + settings_.caution;
  const float further_down = second_pass_ ? INFINITY : 4 * rounding_slack(dim_);
  for_each_lane(begin, end, [&](Place place, float upper) {
    const int64_t row = task.first_row + place.row;
    const int64_t column = task.first_column + place.column;
    const bool is_padding = row >= x_.count || column >= y_.count;
    if (is_padding) return;
    const float error = error_bound(bound_at(tile.row_bounds, place.row), bound_at(tile.column_bounds, place.column));
    const float guess = upper - further_down - errors_down * error;
    row_floors_.add_guess(row, guess);
    column_floors_.add_guess(column, guess);
    *out++ = Candidate{place, upper};
  });
  return out;
}

inline float Search::lower_floor(const Task& task, Candidate candidate) const {
  const float row_floor = row_floors_.from(task.first_row)[candidate.place.row];
  const float column_floor = column_floors_.from(task.first_column)[candidate.place.column];
  return std::min(row_floor, column_floor);
}

// Moves the candidates that still reach a floor to the front, and returns their end.
Candidate* Search::drop_overtaken(const Task& task, Candidate* begin, Candidate* end) const {
  return keep_if(begin, end, [&](Candidate candidate) { return candidate.upper >= lower_floor(task, candidate); });
}

void Search::rescore(const Task& task, const Candidate* begin, const Candidate* end) {
  constexpr int64_t kBatch = 256;
  const float* const rows = x_.rows + task.first_row * dim_;
  const float* const columns = y_.rows + task.first_column * dim_;
  float cosines[kBatch];
  while (begin < end) {
    const int count = std::min<int64_t>(kBatch, end - begin);
    loops_.rescore(rows, columns, dim_, begin, count, cosines);
    for (int i = 0; i < count; ++i) {
      const Place place = begin[i].place;
      add_cosine(task.first_row + place.row, task.first_column + place.column, cosines[i]);
    }
    begin += count;
  }
}

inline void Search::add_cosine(int64_t row, int64_t column, float cosine) {
  row_floors_.add_cosine(row, cosine, y_.first + column);
  column_floors_.add_cosine(column, cosine, x_.first + row);
}

// No task may be running.
void Search::shorten_shortlists() {
  const int64_t column_bands = column_locks_.size();
  parallel_for(tasks(), 1, threads_, [&](int64_t number, int64_t) {
    const Task task = task_at(number / column_bands, number % column_bands);
    Candidate* const begin = task.waiting.data();
    Candidate* const end = begin + task.waiting.size();
    Candidate* const kept = drop_overtaken(task, begin, end);
    waiting_ -= end - kept;
    task.waiting = Shortlist(begin, kept);
  });
}

// Rescores the candidates that are at least `lead` above a floor. Those that reach one by less go on waiting.
void Search::rescore_shortlists(float lead) {
  const int64_t row_bands = row_locks_.size();
  const int64_t column_bands = column_locks_.size();
  const int64_t side = std::max<int64_t>(kSquareBands, threads_);
  const int64_t squares_across = sizes::divide_up(column_bands, side);
  const int64_t squares = sizes::divide_up(row_bands, side) * squares_across;

  parallel_for(squares * side * side, 1, threads_, [&](int64_t number, int64_t) {
    const int64_t square = number / (side * side);
    const Cell within = along_diagonals(number % (side * side), side, side);
    const int64_t row_band = square / squares_across * side + within.row;
    const int64_t column_band = square % squares_across * side + within.column;
    if (row_band >= row_bands || column_band >= column_bands) return;
    const Task task = task_at(row_band, column_band);
    const std::scoped_lock lock(task.row_lock, task.column_lock);

    Candidate* const begin = task.waiting.data();
    Candidate* const end = drop_overtaken(task, begin, begin + task.waiting.size());
    const auto leads = [&](Candidate candidate) { return candidate.upper - lead >= lower_floor(task, candidate); };
    Shortlist rest(begin, end);
    rest.resize(keep_if(rest.data(), rest.data() + rest.size(), std::not_fn(leads)) - rest.data());
    rescore(task, begin, keep_if(begin, end, leads));
    waiting_ -= task.waiting.size() - rest.size();
    task.waiting = Shortlist(rest);  // a copy, which has no spare room
  });
}

}  // namespace mnmt
