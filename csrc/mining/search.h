// The exact k nearest neighbours of every row of x and of y, from one pass over the tiles of x·yᵀ.
//
// `Panels` lays each side out for the tiles. A tile (tile_loops.h) reports the values that reach a row's or a column's
// floor, and `Floors` says how those rise. select.h says why rounded tiles lose nothing.
//
// A rounded tile's hits are only candidates, and the floors overtake most of them later. So they wait, in a shortlist
// for each task, and those that are left at the end are rescored (given their true cosine) once for both their rows.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "mining/floors.h"
#include "mining/panels.h"

namespace mnmt {

struct SearchSettings {
  Numbers numbers;  // the result is the same with either
  Centres centres;  // for bytes
  int64_t room;     // for this many candidates to wait. With less, more are rescored that would have been overtaken
  float caution;    // from 0 to 1: how far a guess lies below a rounded product, as a share of the bound on its error
};

class Search {
 public:
  // Neither side may be empty.
  Search(Isa isa, int threads, const Side& x, const Side& y, int64_t dim, int k, const SearchSettings& settings);

  // The product is cut into this many tasks. Run each once, in as many calls as suits, and then finish.
  int64_t tasks() const { return row_locks_.size() * column_locks_.size(); }
  void run(int64_t begin, int64_t end);
  // False if some rows are in doubt. Then run the tasks once more, which skips the other rows' tiles, and finish again.
  bool finish();

 private:
  using Shortlist = std::vector<Candidate>;

  // A band of rows by a band of columns. Whoever changes their floors or neighbours holds both bands' locks.
  struct Task {
    int64_t first_row;
    int64_t first_column;
    Shortlist& waiting;
    std::mutex& row_lock;
    std::mutex& column_lock;
  };

  Task task_at(int64_t row_band, int64_t column_band);
  void run_task(const Task& task, Candidate* fresh);
  Tile bands_of(const Task& task) const;
  void collect_cosines(const Task& task, const Hit* begin, Hit* end);
  Candidate* collect_candidates(const Task& task, const Tile& tile, const Hit* begin, Hit* end, Candidate* out);

  float lower_floor(const Task& task, Candidate candidate) const;
  Candidate* drop_overtaken(const Task& task, Candidate* begin, Candidate* end) const;
  void rescore(const Task& task, const Candidate* begin, const Candidate* end);
  void add_cosine(int64_t row, int64_t column, float cosine);
  void shorten_shortlists();
  void rescore_shortlists(float lead);

  const MiningLoops& loops_;
  const TileLoop& loop_;
  const int threads_;
  const Side x_;
  const Side y_;
  const int64_t dim_;
  const SearchSettings settings_;
  const Panels row_panels_;
  const Panels column_panels_;
  Floors row_floors_;
  Floors column_floors_;
  bool second_pass_ = false;

  const int64_t row_band_;  // the rows in a band
  const int64_t column_band_;
  std::vector<std::mutex> row_locks_;
  std::vector<std::mutex> column_locks_;
  std::vector<Shortlist> shortlists_;  // [row bands, column bands]
  std::atomic<int64_t> waiting_{0};    // in all the shortlists
  int64_t shorten_at_;                 // when this many are waiting
};

}  // namespace mnmt
