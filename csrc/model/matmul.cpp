// Cuts the result into blocks. One thread sums all of a block, in a fixed order, so no bit depends on their number.
#include "model/matmul.h"

#include <algorithm>

#include "parallel.h"

namespace mnmt {
namespace {

// Blocks are whole register tiles on every instruction set.
constexpr int kRowUnit = 12;
constexpr int kColumnUnit = 32;

int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// The size of each of `parts` equal blocks that cover `count`.
int64_t block_size(int64_t count, int64_t parts, int unit) { return divide_up(divide_up(count, parts), unit) * unit; }

}  // namespace

void multiply(const Product& p) {
  const int64_t columns = block_size(p.columns, divide_up(p.columns, kColumnBlock), kColumnUnit);
  const int64_t across = divide_up(p.columns, columns);
  // The rows are cut finer until every thread has equally many blocks.
  int64_t row_parts = divide_up(p.rows, kRowBlock);
  while (row_parts * across % p.threads) ++row_parts;
  const int64_t rows = block_size(p.rows, row_parts, kRowUnit);

  const MultiplyBlock multiply_block = MNMT_FOR_ISA(p.isa, block_multiplier());
  const int64_t tasks = divide_up(p.rows, rows) * across;
  parallel_with_scratch(tasks, 1, p.threads, kProductScratch, [&](int64_t task, float* scratch) {
    ResultBlock block;
    block.first_row = task / across * rows;
    block.first_column = task % across * columns;
    block.rows = std::min(rows, p.rows - block.first_row);
    block.columns = std::min(columns, p.columns - block.first_column);
    multiply_block(p, block, scratch);
  });
}

}  // namespace mnmt
