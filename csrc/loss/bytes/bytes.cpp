// Shares the products in bytes among threads.
#include "loss/bytes/bytes.h"

#include <algorithm>
#include <vector>

#include "loss/block.h"
#include "parallel.h"

namespace mnmt::bytes {
namespace {

using decode::divide_up;
using decode::equal_part;
using decode::Finish;
using decode::kFirstByteWord;
using decode::kFirstWeightRow;
using decode::stride_for;

constexpr int64_t kMostRows = 320;  // of a product's block, so that their bytes stay near the core
constexpr int64_t kRowsInATurn = 8;

Loops loops_for(Machine machine) { return MNMT_FOR_ISA(machine.isa, loops()); }

template <class T>
StagingKernels<T> staging(Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx2) return mnmt::avx2::staging_kernels<T>();
  if (isa != Isa::portable) return mnmt::avx512::staging_kernels<T>();
#endif
  return mnmt::portable::staging_kernels<T>();
}

// Copies a row to `room` as floats, and meanwhile fetches the `next`.
float* read_row(Machine machine, const Matrix& matrix, int64_t row, int64_t next, float* room) {
  with_type(matrix.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kLine = 64 / sizeof(T);
    const T* data = reinterpret_cast<const T*>(matrix.data);
    for (int64_t d = 0; d < matrix.width; d += kLine) __builtin_prefetch(data + next * matrix.stride + d);
    staging<T>(machine.isa).stage(data + row * matrix.stride, room, matrix.width, /*squash=*/0);
  });
  return room;
}

// The row that a pass over all of them should fetch.
int64_t ahead_of(const Matrix& matrix, int64_t row) { return std::min(row + 2, matrix.count - 1); }

// Calls body(slot, the weight's row of its class) for those of a row's slots for which `is_wanted`.
template <class IsWanted, class Body>
void for_each_class(Machine machine, const Layer& layer, Head head, int64_t row, float* room, const IsWanted& is_wanted,
                    const Body& body) {
  const int64_t end = (row + 1) * head.slots;
  for (int64_t slot = row * head.slots; slot < end; ++slot) {
    if (!is_wanted(slot)) continue;
    const int64_t next = head.classes[std::min(slot + 2, end - 1)];
    body(slot, read_row(machine, layer.weight, head.classes[slot], next, room));
  }
}

void multiply(Machine machine, Rows in, const float* panels, int64_t depth, Part outputs, Rows out, Finish finish) {
  const decode::LinearLoops products = decode::linear_loops_for(machine.isa);
  const float* first_panel = panels + outputs.first * (kFirstWeightRow + depth);
  const int64_t panel_count = outputs.count / products.panel_width;
  products.multiply_bytes({in, out.from_column(outputs.first), first_panel, panel_count, depth, finish});
}

}  // namespace

void moments(Machine machine, Matrix matrix, float* mean, float* variance) {
  constexpr int64_t kRowsInFloat = 512;
  const Loops loops = loops_for(machine);
  const int64_t width = matrix.width;
  const int64_t blocks = divide_up(matrix.count, kRowsInFloat);
  std::vector<float> pivot(width);  // near the mean, so that the variance does not cancel
  read_row(machine, matrix, 0, 0, pivot.data());
  std::vector<float> parts(blocks * 2 * width);
  parallel_with_scratch(blocks, /*grain=*/1, machine.threads, width, [&](int64_t block, Worker worker) {
    float* sums = &parts[block * 2 * width];
    for (int64_t row = block * kRowsInFloat; row < std::min((block + 1) * kRowsInFloat, matrix.count); ++row) {
      const float* values = read_row(machine, matrix, row, ahead_of(matrix, row), worker.scratch);
      loops.add_moments(values, pivot.data(), width, sums, sums + width);
    }
  });

  std::vector<double> means(2 * width);
  for (int64_t block = 0; block < blocks; ++block)
    for (int64_t i = 0; i < 2 * width; ++i) means[i] += double(parts[block * 2 * width + i]) / matrix.count;
  for (int64_t d = 0; d < width; ++d) {
    mean[d] = pivot[d] + means[d];
    variance[d] = std::max(means[width + d] - means[d] * means[d], 0.0);
  }
}

void round_layer(Machine machine, const Layer& layer) {
  const Loops loops = loops_for(machine);
  const Matrix& weight = layer.weight;
  const int64_t last_group = layer.padded_classes() - kGroup;
  const int64_t words = kFirstWeightRow + weight.width / 4;
  std::fill_n(layer.panels + last_group * words, kGroup * words, 0.0f);
  std::fill_n(layer.scales + last_group, kGroup, 0.0f);
  constexpr int64_t kGrain = 16 * kGroup;  // whole panels, so that no two threads write to one
  parallel_with_scratch(weight.count, kGrain, machine.threads, weight.width, [&](int64_t i, Worker worker) {
    loops.round_class(layer, i, read_row(machine, weight, i, ahead_of(weight, i), worker.scratch), machine.is_narrow());
  });
}

void rounded_logits(Machine machine, const Layer& layer, Rows hidden, Rows logits) {
  const Loops loops = loops_for(machine);
  const int64_t width = layer.weight.width;
  decode::Room room;
  const Rows in = room.rows(hidden.count, kFirstByteWord + width / 4);
  parallel_with_scratch(hidden.count, /*grain=*/64, machine.threads, width, [&](int64_t row, Worker worker) {
    loops.round_state(layer, hidden[row], worker.scratch, in[row]);
  });

  const int64_t groups = layer.padded_classes() / kGroup;
  const int64_t down = divide_up(hidden.count, kMostRows);
  const int64_t across = std::min<int64_t>(groups, 16 * machine.threads);
  parallel_for(down * across, /*grain=*/1, machine.threads, [&](int64_t task, int64_t /*end*/) {
    const Part rows = equal_part(hidden.count, task % down, down);
    const Part some = equal_part(groups, task / down, across);
    const Part classes = {some.first * kGroup, some.count * kGroup};
    multiply(machine, in.part(rows), layer.panels, width / 4, classes, logits.part(rows), Finish::store);
  });
}

void best_classes(Machine machine, Rows logits, int64_t classes, const int64_t* target, int k, int64_t* best) {
  const Loops loops = loops_for(machine);
  parallel_for(logits.count, kRowsInATurn, machine.threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) loops.best(logits[row], classes, target[row], k, best + row * k);
  });
}

void exact_logits(Machine machine, const Layer& layer, Rows hidden, Head head) {
  const Loops loops = loops_for(machine);
  const int64_t width = layer.weight.width;
  parallel_with_scratch(hidden.count, kRowsInATurn, machine.threads, width, [&](int64_t row, Worker worker) {
    const auto compute = [&](int64_t slot, const float* weights) {
      head.values[slot] = loops.dot(hidden[row], weights, width) + (layer.bias ? layer.bias[head.classes[slot]] : 0);
    };
    for_each_class(machine, layer, head, row, worker.scratch, [](int64_t) { return true; }, compute);
  });
}

// A stretch of a few tiles is turned for all the threads, and then each takes its own rows through those tiles.
void hidden_gradient(Machine machine, const Layer& layer, Tail tail, Head head, Rows out) {
  const Loops loops = loops_for(machine);
  const int64_t width = layer.weight.width;
  const int64_t classes = layer.padded_classes();
  const int64_t tiles = divide_up(classes, kRowTile);
  const int64_t tile_size = (kFirstWeightRow + kRowTile / 4) * width;
  const Buffer<float> turned = allocate<float>(std::min(tiles, kTurnedTiles) * tile_size);
  const auto classes_of = [&](int64_t tile) {
    return Part{tile * kRowTile, std::min(kRowTile, classes - tile * kRowTile)};
  };
  const auto panels_of = [&](int64_t tile) { return turned.get() + tile % kTurnedTiles * tile_size; };

  decode::Room room;
  const Rows in = room.rows(out.count, kFirstByteWord + kRowTile / 4);
  std::vector<double> sums(out.count);
  const auto add_tile = [&](int64_t tile, Part rows, float* scratch) {
    const Part some = classes_of(tile);
    const Rows gradient = tail.gradient.from_column(some.first);
    const int64_t end = rows.first + rows.count;
    for (int64_t row = rows.first; row < end; ++row) {
      sums[row] += loops.round_tail_row(gradient[row], tail.floor[row], layer.scales + some.first, some.count,
                                        machine.is_narrow(), gradient[std::min(row + 1, end - 1)], scratch, in[row]);
    }
    const Finish finish = tile == 0 ? Finish::store : Finish::add;
    multiply(machine, in.part(rows), panels_of(tile), some.count / 4, {0, width}, out.part(rows), finish);
  };

  const int64_t blocks = std::min(out.count, divide_up(out.count, kMostRows * machine.threads) * machine.threads);
  for (int64_t first = 0; first < tiles; first += kTurnedTiles) {
    const int64_t count = std::min(kTurnedTiles, tiles - first);
    parallel_for(count, /*grain=*/1, machine.threads, [&](int64_t i, int64_t /*end*/) {
      loops.turn_classes(layer, classes_of(first + i), panels_of(first + i));
    });
    parallel_with_scratch(blocks, /*grain=*/1, machine.threads, kRowTile, [&](int64_t block, Worker worker) {
      for (int64_t i = 0; i < count; ++i) add_tile(first + i, equal_part(out.count, block, blocks), worker.scratch);
    });
  }

  parallel_with_scratch(out.count, kRowsInATurn, machine.threads, width, [&](int64_t row, Worker worker) {
    loops.unround_gradient(layer, out[row]);
    loops.add_scaled(out[row], sums[row] + double(tail.floor[row]) * tail.classes, layer.mean, width);
    const auto add = [&](int64_t slot, const float* weights) {
      loops.add_scaled(out[row], head.values[slot], weights, width);
    };
    const auto has_gradient = [&](int64_t slot) { return head.values[slot] != 0; };
    for_each_class(machine, layer, head, row, worker.scratch, has_gradient, add);
  });
}

void weight_tail(Machine machine, Tail tail, Centred hidden, const float* constant, Rows out, Finish finish,
                 float* sums) {
  const Loops loops = loops_for(machine);
  const int64_t depth = divide_up(hidden.unit.count, 4);
  const Buffer<float> panels = allocate<float>((kFirstWeightRow + depth) * hidden.width);
  loops.round_states(hidden, constant, machine.is_narrow(), panels.get());

  const int64_t padded_rows = divide_up(hidden.unit.count, kGroup) * kGroup;
  const int64_t stride = stride_for(kFirstByteWord + padded_rows / 4);
  const int64_t tiles = divide_up(tail.classes, kColumnTile);
  const int64_t room = kColumnTile * (stride + padded_rows);
  parallel_with_scratch(tiles, /*grain=*/8, machine.threads, room, [&](int64_t tile, Worker worker) {
    const Part classes = {tile * kColumnTile, std::min(kColumnTile, tail.classes - tile * kColumnTile)};
    const Rows in = {worker.scratch, classes.count, stride};
    loops.round_tail_columns(tail, hidden.norms, classes, worker.scratch + kColumnTile * stride, in);
    for (int64_t i = 0; i < classes.count; ++i) sums[classes.first + i] = in[i][decode::kShareWord];
    if (out.data) multiply(machine, in, panels.get(), depth, {0, hidden.width}, out.part(classes), finish);
  });
}

// Each thread owns some classes, and adds the rows to them in order.
void add_weight_head(Machine machine, Head head, Rows hidden, int64_t width, Rows out) {
  const Loops loops = loops_for(machine);
  parallel_for(machine.threads, /*grain=*/1, machine.threads, [&](int64_t owner, int64_t /*end*/) {
    for (int64_t slot = 0; slot < hidden.count * head.slots; ++slot) {
      if (head.values[slot] == 0 || head.classes[slot] % machine.threads != owner) continue;
      loops.add_scaled(out[head.classes[slot]], head.values[slot], hidden[slot / head.slots], width);
    }
  });
}

}  // namespace mnmt::bytes
