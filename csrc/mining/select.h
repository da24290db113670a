// Who is a neighbour, who may be one, and which neighbour a row proposes. The CPU and CUDA builds share all of it.
// mnmt_kernels/mining/keys.py and reference.py say the same in torch.
//
// The search multiplies rounded rows, which is fast, and is still exact. It keeps three invariants:
//
//   1. A row's `best` holds only true cosines.
//   2. A rounded product is turned into an upper bound on the true cosine, by `to_upper_bound`.
//   3. A pair is dropped for a row only if that bound is below the row's floor, a value that its k-th true cosine
//      reaches by the end. Any other pair gets its true cosine.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MNMT_SHARED __host__ __device__ __forceinline__
#else
#define MNMT_SHARED inline __attribute__((always_inline))
#endif

namespace mnmt {

// The true cosine of two unit rows is this float32 sum: chain c adds up the products at c, c + 16, c + 32, ... with
// fused multiply-adds, and the chains are then added in order. Every kernel keeps to it, bit for bit, so equal
// rows tie wherever they meet.
constexpr int kChains = 16;

// Unit rows are padded with zeros to a multiple of this. Below, `dim` is that padded width.
constexpr int kRowAlignment = 64;

// A score in the high half and the complement of an index in the low half. As integers, keys order by score, and
// among equal scores the lower index is the greater key.
using Key = int64_t;

// Score -inf, index -1.
constexpr Key kNoKey = Key(uint64_t{0x807fffff} << 32);

// Flips all but the sign of a negative float's bits, so that integers order as the floats do. It is its own inverse.
MNMT_SHARED int32_t reorder(int32_t bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

MNMT_SHARED Key make_key(float score, int64_t index) {
  score += 0.0f;  // turns -0 into 0, so that the two tie
  int32_t bits;
  memcpy(&bits, &score, sizeof bits);
  const uint64_t high = uint32_t(reorder(bits));
  const uint32_t low = ~uint32_t(index);
  return Key((high << 32) | low);
}

MNMT_SHARED float score_of(Key key) {
  const int32_t bits = reorder(int32_t(key >> 32));
  float score;
  memcpy(&score, &bits, sizeof score);
  return score;
}

MNMT_SHARED int32_t index_of(Key key) { return int32_t(~uint32_t(key)); }

// Keeps the k greatest distinct keys in `best`, greatest first. So the order of offers does not matter.
MNMT_SHARED void offer(Key* best, int k, Key key) {
  if (key <= best[k - 1]) return;
  int place = k - 1;
  while (place > 0 && best[place - 1] < key) --place;
  if (place > 0 && best[place - 1] == key) return;
  for (int i = k - 1; i > place; --i) best[i] = best[i - 1];
  best[place] = key;
}

// A block of one corpus.
struct Side {
  const float* rows;  // [count, dim] unit rows
  Key* best;          // [count, k]: each row's neighbours so far. Their indices count in the other side's corpus
  int64_t first;      // the index of the first row in its corpus
  int64_t count;
};

// What is known of a row that was centred and rounded. For the centres μ and ν, let x = μ + a and y = ν + b, and let
// â and b̂ be the rounded a and b. Then
//
//   x·y = a·b + x·ν + μ·b    and    a·b - â·b̂ = (a - â)·b + â·(b - b̂) ≤ |a - â|·|b| + |â|·|b - b̂|.
//
// T is float, or a vector of several rows' floats. Python relies on the order of the fields.
template <class T>
struct Bound {
  T scale;   // â = scale · the stored numbers
  T offset;  // x·ν for a row of x and μ·b for a row of y, plus rounding_slack
  T norm;    // at least |a| and |â|
  T error;   // at least |a - â|
};

// How far a·b can be from â·b̂.
MNMT_SHARED float error_bound(const Bound<float>& a, const Bound<float>& b) {
  return a.error * b.norm + a.norm * b.error;
}

// Turns the product of two rows' stored numbers into a value that their true cosine cannot exceed:
// â·b̂, plus the bound on a·b - â·b̂, plus the two offsets.
template <class T>
MNMT_SHARED void to_upper_bound(T& product, const Bound<float>& a, const Bound<T>& b) {
  product = product * (a.scale * b.scale) + (a.error * b.norm + (a.norm * b.error + (a.offset + b.offset)));
}

// Half of all that float32's own rounding can add to the bound. Each of a pair's two offsets carries one half.
//
// With u = 2⁻²⁴, a sum in chains is off by at most g = (dim/16 + 16)·u times the product of its rows' norms. That is g
// for the cosine, g for x·ν, and 2·g for μ·b, since |b| ≤ 2. Centring and to_upper_bound round fewer than 20 values,
// each under 8. So the total is under 4·g + 160·u, and the two halves give 8·g + 160·u.
MNMT_SHARED float rounding_slack(int64_t dim) { return (dim / 4 + 144) * 0x1p-24f; }

// A factor that covers the rounding in a norm of up to 16,384 float32 numbers, summed in any order.
constexpr float kNormSlack = 1.001f;

enum class Margin { ratio, distance, absolute };

// The means are each row's mean cosine to its neighbours. A ratio to a mean that is not positive would rank the cosines
// backwards, so it is NaN, which is no pair.
MNMT_SHARED float margin_score(Margin margin, float cosine, float mean, float other_mean) {
  const float usual = (mean + other_mean) * 0.5f;
  if (margin == Margin::ratio) return usual > 0.0f ? cosine / usual : NAN;
  if (margin == Margin::distance) return cosine - usual;
  return cosine;
}

// The key of the best margin among one row's `best` [k] neighbours, or kNoKey.
MNMT_SHARED Key propose(Margin margin, const Key* best, int k, float mean, const float* other_means) {
  Key proposal = kNoKey;
  for (int i = 0; i < k && best[i] != kNoKey; ++i) {
    const int32_t index = index_of(best[i]);
    const float score = margin_score(margin, score_of(best[i]), mean, other_means[index]);
    const bool is_number = score == score;
    if (is_number) offer(&proposal, 1, make_key(score, index));
  }
  return proposal;
}

}  // namespace mnmt
