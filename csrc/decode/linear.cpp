// Packs a layer's weights, and shares its products among threads.
#include "decode/linear.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "parallel.h"

namespace mnmt::decode {
namespace {

constexpr int kBytesInWord = 4;
constexpr int kMostRows = 256;                  // of a block, so that its inputs stay near the core
constexpr int64_t kLeastWork = 100'000;         // words of weights × rows. Less is not worth another thread's while
constexpr int64_t kLeastRowsOfWork = 4;         // fewer rows take as long, since the weights must be fetched
constexpr int kBlocksForEachThread = 32;        // so that the threads end together
constexpr int64_t kQuantizedTogether = 16'384;  // floats

// What 1 stands for in an output's int8 weights. No weight is more than 127 of it, nor is the sum of a pair.
float int8_scale(const float* weights, int64_t count) {
  float reach = 0;
  for (int64_t i = 0; i < count; i += 2) {
    const float even = weights[i];
    const float odd = i + 1 < count ? weights[i + 1] : 0;
    if (!std::isfinite(even + odd)) return NAN;
    reach = std::max({reach, std::abs(even), std::abs(odd), std::abs(even + odd)});
  }
  return reach / 127;
}

// Calls body(task) for each task in [0, count). A thread takes a run of its own in order, so the weights that one task
// fetches ahead are those of its next. Then it helps with its neighbour's run.
template <class Body>
void parallel_in_runs(int64_t count, int threads, const Body& body) {
  struct alignas(64) Cursor {
    std::atomic<int64_t> taken{0};
  };
  const int64_t runs = std::min<int64_t>(count, threads);
  std::vector<Cursor> cursors(runs);
  parallel_for(runs, /*grain=*/1, threads, [&](int64_t own, int64_t /*end*/) {
    for (const int64_t number : {own, (own + 1) % runs}) {
      const Part run = equal_part(count, number, runs);
      for (int64_t i = cursors[number].taken++; i < run.count; i = cursors[number].taken++) body(run.first + i);
    }
  });
}

}  // namespace

LinearLoops linear_loops_for(Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx512_vnni) return avx512_vnni::linear_loops();
#endif
  return MNMT_FOR_ISA(isa, linear_loops());
}

Linear::Linear(Isa isa, int threads, PlainLinear plain, bool is_int8)
    : loops_(linear_loops_for(isa)),
      is_int8_(is_int8),
      outputs_(plain.outputs),
      inputs_(plain.inputs),
      depth_(is_int8 ? divide_up(inputs_, kBytesInWord) : inputs_),
      panel_size_((kFirstWeightRow + depth_) * loops_.panel_width),
      panel_count_(divide_up(outputs_, loops_.panel_width)),
      panels_(allocate<float>(panel_count_ * panel_size_)) {
  parallel_for(panel_count_, /*grain=*/8, threads, [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      float* panel = panels_.get() + number * panel_size_;
      std::fill_n(panel, panel_size_, 0.0f);
      const int64_t first = number * loops_.panel_width;
      const int64_t last = std::min(first + loops_.panel_width, outputs_);
      for (int64_t output = first; output < last; ++output) pack_output(plain, output, panel + output - first);
    }
  });
}

// Fills one column of a panel, which holds zeros.
void Linear::pack_output(PlainLinear plain, int64_t output, float* column) const {
  const auto word = [&](int64_t row) { return column + row * loops_.panel_width; };
  const float* weights = plain.weight + output * inputs_;
  if (plain.bias) *word(kBiasRow) = plain.bias[output];
  if (!is_int8_) {
    for (int64_t i = 0; i < inputs_; ++i) *word(kFirstWeightRow + i) = weights[i];
    return;
  }

  const float scale = int8_scale(weights, inputs_);
  *word(kScaleRow) = scale;
  if (!(scale > 0)) return;
  int32_t sum = 0;
  for (int64_t i = 0; i < inputs_; ++i) {
    const int8_t rounded = std::rint(weights[i] / scale);
    reinterpret_cast<int8_t*>(word(kFirstWeightRow + i / kBytesInWord))[i % kBytesInWord] = rounded;
    sum += rounded;
  }
  *word(kSumRow) = sum;
}

Rows Linear::prepare(Rows rows, Room& room, int threads) const {
  if (!is_int8_) return rows;
  const Rows bytes = room.rows(rows.count, kFirstByteWord + depth_);
  parallel_for(rows.count, divide_up(kQuantizedTogether, inputs_), threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) loops_.quantize(rows[row], inputs_, bytes[row]);
  });
  return bytes;
}

void Linear::multiply(Rows prepared, Rows out, Finish finish, int threads) const {
  const int64_t rows = prepared.count;
  const int64_t work = std::max(rows, kLeastRowsOfWork) * panel_count_ * panel_size_;
  const int64_t most_blocks = threads == 1 ? 1 : kBlocksForEachThread * threads;
  const int64_t blocks = std::clamp<int64_t>(work / kLeastWork, 1, most_blocks);
  const int64_t down = divide_up(rows, kMostRows);
  const int64_t across = std::min(blocks, panel_count_);

  const auto multiply_block = is_int8_ ? loops_.multiply_bytes : loops_.multiply_floats;
  const auto run_task = [&](int64_t task) {
    const Part some_rows = equal_part(rows, task / across, down);
    const Part some_panels = equal_part(panel_count_, task % across, across);
    Block block;
    block.in = prepared.part(some_rows);
    block.out = out.part(some_rows).from_column(some_panels.first * loops_.panel_width);
    block.panels = panels_.get() + some_panels.first * panel_size_;
    block.panel_count = some_panels.count;
    block.depth = depth_;
    block.finish = finish;
    multiply_block(block);
  };
  if (down * across == 1) return run_task(0);
  parallel_in_runs(down * across, threads, run_task);
}

}  // namespace mnmt::decode
