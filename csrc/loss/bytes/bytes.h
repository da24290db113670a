// The output layer's three products in bytes, and the sparse ones that are exact.
// kernels/mnmt_kernels/loss/in_bytes/reference.py has the formulas, under the same names.
//
// The products themselves are the decoder's. This folder rounds their factors into the rows and panels of
// decode/linear.h. Each result is summed in one fixed order, so no bit depends on the threads.
#pragma once

#include <cstdint>

#include "decode/linear.h"
#include "floats.h"
#include "isa.h"

namespace mnmt::bytes {

using decode::Part;
using decode::Rows;

// Widths are multiples of this, and so is the room for a row of logits. Along a product's depth, word i of a group
// holds its elements i, i + 16, i + 32 and i + 48, so that whole vectors become bytes with no shuffle.
constexpr int kGroup = 64;
constexpr int kGroupWords = kGroup / 4;

// The most classes that best_classes() finds.
constexpr int kMostBest = 64;

// The classes that share one scale in a row of the logits' gradient.
constexpr int64_t kRowTile = 1024;
// The tiles of the layer that are held in their turned form at once.
constexpr int64_t kTurnedTiles = 4;
// The classes whose columns of that gradient are rounded together: whole vectors, and whole tiles of a product.
constexpr int64_t kColumnTile = 80;

struct Machine {
  Isa isa;
  int threads;

  // Whether pairs of products are added in 16 bits, which must not saturate.
  bool is_narrow() const { return isa != Isa::avx512_vnni; }
};

// A matrix of any dtype, whose columns are adjacent.
struct Matrix {
  uintptr_t data;
  Dtype dtype;
  int64_t count;
  int64_t width;
  int64_t stride;
};

// Some classes for each row, and a number for each. Both are [rows, slots].
struct Head {
  const int64_t* classes;
  float* values;
  int64_t slots;
};

// An output layer and its rounded copy. The caller owns the memory.
struct Layer {
  Matrix weight;
  const float* bias;     // [classes], or null
  const float* mean;     // [width], of the weight's rows
  const float* centre;   // [width], near the mean of the hidden states
  const float* balance;  // [width]. It multiplies the hidden states, and divides the weight
  float* panels;         // [padded_classes(), kFirstWeightRow + width / 4] words
  float* scales;         // [padded_classes()]

  int64_t padded_classes() const { return decode::divide_up(weight.count, kGroup) * kGroup; }
};

// The logits' gradient, but for a `floor` [rows] that every class of a row has. Past the last class it is that floor.
struct Tail {
  Rows gradient;
  const float* floor;
  int64_t classes;
};

// Hidden states, as `centre` [width] + `norms` [rows] · `unit` [rows, width].
struct Centred {
  Rows unit;
  int64_t width;
  const float* norms;
  const float* centre;
};

// Each column's mean and variance.
void moments(Machine machine, Matrix matrix, float* mean, float* variance);

// Fills `panels` and `scales`.
void round_layer(Machine machine, const Layer& layer);

void rounded_logits(Machine machine, const Layer& layer, Rows hidden, Rows logits);

// Fills `best` [rows, k] with each row's largest but for its `target`, in order.
void best_classes(Machine machine, Rows logits, int64_t classes, const int64_t* target, int k, int64_t* best);

// Fills the head's values with its logits.
void exact_logits(Machine machine, const Layer& layer, Rows hidden, Head head);

// Writes the hidden states' gradient to `out`.
void hidden_gradient(Machine machine, const Layer& layer, Tail tail, Head head, Rows out);

// Stores or adds tailᵀ·hidden + `constant` [width] in `out`, unless that has no data. It fills `sums` [classes] with
// the tail's column sums.
void weight_tail(Machine machine, Tail tail, Centred hidden, const float* constant, Rows out, decode::Finish finish,
                 float* sums);

// Adds headᵀ·hidden to `out` [classes, width].
void add_weight_head(Machine machine, Head head, Rows hidden, int64_t width, Rows out);

// ---- The vector loops, from loops.h ----

struct Loops {
  float (*dot)(const float* a, const float* b, int64_t width);
  // to += factor·from
  void (*add_scaled)(float* to, float factor, const float* from, int64_t width);
  // Adds row - pivot to `sums`, and its square to `squares`.
  void (*add_moments)(const float* row, const float* pivot, int64_t width, float* sums, float* squares);
  void (*best)(const float* row, int64_t count, int64_t apart, int k, int64_t* classes);
  // Rounds one class into the layer's panels. It overwrites `row`.
  void (*round_class)(const Layer& layer, int64_t number, float* row, bool is_narrow);
  // Rounds a hidden state into a row of bytes. `room` holds its width.
  void (*round_state)(const Layer& layer, const float* state, float* room, float* out);
  // Takes a gradient with respect to a rotated and balanced state back to the state's own dimensions.
  void (*unround_gradient)(const Layer& layer, float* gradient);
  // Writes panels in which these classes of the layer are the depth, and its dimensions the outputs.
  void (*turn_classes)(const Layer& layer, Part classes, float* panels);
  // Rounds `count` classes of a row's tail, times their `scales`, and returns the tail's sum. `room` holds as many.
  // Meanwhile it fetches the `next` row's.
  float (*round_tail_row)(const float* gradient, float floor, const float* scales, int64_t count, bool is_narrow,
                          const float* next, float* room, float* out);
  // Writes panels in which the rows are the depth.
  void (*round_states)(const Centred& hidden, const float* constant, bool is_narrow, float* panels);
  // Rounds a tile of the tail's columns, times `norms`, into rows of `out`. `room` is [rows in whole groups, the tile].
  void (*round_tail_columns)(const Tail& tail, const float* norms, Part classes, float* room, Rows out);
};

// clang-format off
namespace avx512   { Loops loops(); }
namespace avx2     { Loops loops(); }
namespace portable { Loops loops(); }
// clang-format on

}  // namespace mnmt::bytes
