// A linear layer whose weights are packed once, as float32 or as int8. kernels/mnmt_kernels/decode/int8.py has the
// formulas of the second.
//
// Both kinds are laid out in *words* of four bytes, which hold one float32 or four int8. Each output is summed in one
// fixed order, so no bit of a row's result depends on the other rows or on the number of threads.
#pragma once

#include <cstdint>
#include <memory>

#include "decode/rows.h"
#include "isa.h"

namespace mnmt::decode {

// A *panel* holds all that a step of adjacent outputs needs: these rows of floats, and then `depth` rows of words.
enum PanelRow { kBiasRow, kScaleRow, kSumRow, kMeanRow, kFirstWeightRow };

// In int8, a row of inputs starts with these floats, and its bytes follow. An input is low + byte·step. Each output
// also gains the row's share times its own mean, which puts back what the loss takes out of its factors.
enum RangeWord { kLowWord, kStepWord, kShareWord, kFirstByteWord };

// What happens to an output as it leaves the registers.
enum class Finish { store, relu, add };

// Some rows of a product, by some panels.
struct Block {
  Rows in;
  Rows out;  // from the first panel's first column on
  const float* panels;
  int64_t panel_count;
  int64_t depth;
  Finish finish;
};

struct LinearLoops {
  int panel_width;
  void (*multiply_floats)(const Block&);
  void (*multiply_bytes)(const Block&);
  // Rounds a row of inputs to bytes, after its range.
  void (*quantize)(const float* row, int64_t width, float* out);
};

// clang-format off
namespace avx512_vnni { LinearLoops linear_loops(); }
namespace avx512      { LinearLoops linear_loops(); }
namespace avx2        { LinearLoops linear_loops(); }
namespace portable    { LinearLoops linear_loops(); }
// clang-format on

LinearLoops linear_loops_for(Isa isa);

// The weights as torch holds them.
struct PlainLinear {
  const float* weight;  // [outputs, inputs]
  const float* bias;    // [outputs], or null
  int64_t outputs;
  int64_t inputs;
};

// Copies share their weights.
class Linear {
 public:
  Linear(Isa isa, int threads, PlainLinear plain, bool is_int8);

  int64_t outputs() const { return outputs_; }
  int64_t bytes() const { return panel_count_ * panel_size_ * sizeof(float); }

  // `rows` in the form that multiply() reads, which suits any layer of this kind and width. It may lie in `room`.
  Rows prepare(Rows rows, Room& room, int threads) const;

  // It writes whole panels, so also to the room past each row's last output.
  void multiply(Rows prepared, Rows out, Finish finish, int threads) const;

 private:
  void pack_output(PlainLinear plain, int64_t output, float* column) const;

  LinearLoops loops_;
  bool is_int8_;
  int64_t outputs_;
  int64_t inputs_;
  int64_t depth_;       // words for each output
  int64_t panel_size_;  // words
  int64_t panel_count_;
  std::shared_ptr<float[]> panels_;
};

}  // namespace mnmt::decode
