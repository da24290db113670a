// The exact k nearest neighbours of every row and every column, from one pass over the tiles of x·yᵀ.
#pragma once

#include <mutex>
#include <vector>

#include "mining/panels.h"
#include "mining/shortlists.h"

namespace mnmt {

class Search {
 public:
  // With centres the tiles are int8, and otherwise float32. The result is the same. Neither side may be empty.
  Search(Isa isa, int threads, const Side& x, const Side& y, int64_t dim, int k, Centres centres);

  // The product is cut into this many tasks. Run each once, in as many calls as suits, and then finish.
  int64_t tasks() const { return row_locks_.size() * column_locks_.size(); }
  void run(int64_t begin, int64_t end);
  void finish();

 private:
  void run_task(int64_t first_row, int64_t first_column);
  template <bool kBounded>
  void collect(const Hits& hits, int64_t row, int64_t column);

  const MiningLoops& loops_;
  const int threads_;
  const int64_t rows_, columns_, dim_;
  const bool bounded_;
  const Panels row_panels_, column_panels_;
  Shortlists row_lists_, column_lists_;
  // A task is a band of rows by a band of columns, and owns both bands' lists while it runs.
  const int64_t row_band_, column_band_;
  std::vector<std::mutex> row_locks_, column_locks_;
};

}  // namespace mnmt
