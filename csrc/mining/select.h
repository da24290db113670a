// Who is a neighbour, who may be one, and which neighbour a row proposes. The CPU and CUDA builds share all of it.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MNMT_SHARED __host__ __device__ __forceinline__
#else
#define MNMT_SHARED inline __attribute__((always_inline))
#endif

namespace mnmt {

// THE cosine of two unit rows is this float32 sum: chain c adds up the products at c, c + 16, c + 32, ... with
// fused multiply-adds, and the chains are then added in order. Every kernel keeps to it, bit for bit, so equal
// rows tie wherever they meet.
constexpr int kChains = 16;

// Unit rows are padded with zeros to a multiple of this.
constexpr int kRowAlignment = 64;

// A score in the high half and the complement of an index in the low half. As integers, keys order by score, and
// among equal scores the lower index is the greater key.
using Key = int64_t;

// Score -inf, index -1.
constexpr Key kNoKey = Key(uint64_t{0x807fffff} << 32);

// Between a float's bits and an integer of the same order. It is its own inverse.
MNMT_SHARED int32_t reorder(int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

MNMT_SHARED Key make_key(float score, int64_t index) {
  score += 0.0f;  // -0 ties with 0
  int32_t bits;
  memcpy(&bits, &score, sizeof bits);
  return Key(uint64_t{uint32_t(reorder(bits))} << 32 | ~uint32_t(index));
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

// One side of a block: unit rows, where they begin in their corpus, and their best neighbours so far.
struct Side {
  const float* rows;  // [count, dim]
  Key* best;          // [count, k]
  int64_t first, count;
};

// What is known of a row that was centred and rounded. With x = μ + a, y = ν + b and â, b̂ the rounded a and b,
//
//   x·y = a·b + x·ν + μ·b    and    a·b - â·b̂ = (a - â)·b + â·(b - b̂) ≤ |a - â|·|b| + |â|·|b - b̂|.
//
// T is float, or a vector of several rows' floats.
template <class T>
struct Bound {
  T scale;   // â = scale · the stored numbers
  T offset;  // x·ν, or μ·b, plus rounding_slack
  T norm;    // at least |a| and |â|
  T error;   // at least |a - â|
};

// Turns the product of two rows' stored numbers into a value that their cosine cannot exceed.
template <class T>
MNMT_SHARED void to_upper_bound(T& product, const Bound<float>& a, const Bound<T>& b) {
  product = product * (a.scale * b.scale) + (a.error * b.norm + (a.norm * b.error + (a.offset + b.offset)));
}

// Half of all that float32 itself can add. With u = 2⁻²⁴, a sum in chains is within g = (dim/16 + 16)·u of the
// product of its rows' norms: g for the cosine, g and 2·g for the offsets. Centring and to_upper_bound round fewer
// than 20 values, each under 8. That is under 4·g + 160·u, and the two halves give 8·g + 160·u.
MNMT_SHARED float rounding_slack(int64_t dim) { return (dim / 4 + 144) * 0x1p-24f; }

// Covers the rounding in a norm of up to 16,384 float32 numbers, summed in any order.
constexpr float kNormSlack = 1.001f;

enum class Margin { ratio, distance, absolute };

// The means are each row's mean cosine to its neighbours.
MNMT_SHARED float margin_score(Margin margin, float cosine, float mean, float other_mean) {
  const float usual = (mean + other_mean) * 0.5f;
  return margin == Margin::ratio ? cosine / usual : margin == Margin::distance ? cosine - usual : cosine;
}

// The neighbour with the best margin, and that margin. A ratio of 0/0 is no score.
MNMT_SHARED Key propose(Margin margin, const Key* best, int k, float mean, const float* other_means) {
  Key proposal = kNoKey;
  for (int i = 0; i < k && best[i] != kNoKey; ++i) {
    const int32_t index = index_of(best[i]);
    const float score = margin_score(margin, score_of(best[i]), mean, other_means[index]);
    if (score == score) offer(&proposal, 1, make_key(score, index));
  }
  return proposal;
}

}  // namespace mnmt
