// Mining's loops over single rows; `MiningLoops` says what each does. Included inside an instruction set's namespace,
// after `fused`.

#include "simd/rotation.h"

static inline Vec vector_at(const float* from) { return load_unaligned<Vec>(from); }
static inline void put_vector(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

static inline Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

static inline float sum_of_lanes(Vec v) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += v[lane];
  return total;
}

static inline float greatest_lane(Vec v) {
  float most = v[0];
  for (int lane = 1; lane < kLanes; ++lane) most = v[lane] > most ? v[lane] : most;
  return most;
}

// In double precision, where no float's square overflows or is rounded.
static void normalize(const float* __restrict row, int64_t dim, float* __restrict unit) {
  const int64_t in_chains = dim / kChains * kChains;
  double squares[kChains] = {};
  for (int64_t d = 0; d < in_chains; d += kChains) {
    for (int c = 0; c < kChains; ++c) squares[c] += double{row[d + c]} * row[d + c];
  }
  double total = 0;
  for (int64_t d = in_chains; d < dim; ++d) total += double{row[d]} * row[d];
  for (double square : squares) total += square;

  const double factor = 1 / __builtin_sqrt(total);
  for (int64_t d = 0; d < dim; ++d) unit[d] = row[d] * factor;
  for (int64_t d = dim; d % kRowAlignment != 0; ++d) unit[d] = 0;
}

// The two rows of a cosine.
struct Factors {
  const float* left;
  const float* right;
};

// out[i] is the cosine of factors_of(i). Several at once, while the next ones are fetched: they lie anywhere in memory.
template <class FactorsOf>
static inline void several_cosines(const FactorsOf& factors_of, int64_t dim, int count, float* out) {
  constexpr int kAtOnce = kLanes == 4 ? 2 : 4;
  constexpr int kChainVectors = kChains / kLanes;  // a lane is a chain

  for (int first = 0; first < count; first += kAtOnce) {
    Factors now[kAtOnce];
    Factors next[kAtOnce];
    for (int i = 0; i < kAtOnce; ++i) {
      // Past the end, the last is computed again and not stored.
      now[i] = factors_of(first + i < count ? first + i : count - 1);
      next[i] = factors_of(first + kAtOnce + i < count ? first + kAtOnce + i : count - 1);
    }

    Vec chains[kAtOnce][kChainVectors] = {};
    for (int64_t d = 0; d < dim; d += kChains) {
      MNMT_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        __builtin_prefetch(next[i].left + d, /*for_writing=*/0, /*locality=*/2);
        __builtin_prefetch(next[i].right + d, /*for_writing=*/0, /*locality=*/2);
        MNMT_UNROLL for (int v = 0; v < kChainVectors; ++v) {
          const int64_t at = d + v * kLanes;
          chains[i][v] = fused(vector_at(now[i].left + at), vector_at(now[i].right + at), chains[i][v]);
        }
      }
    }

    float sums[kAtOnce][kChains];
    MNMT_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      MNMT_UNROLL for (int v = 0; v < kChainVectors; ++v) put_vector(sums[i] + v * kLanes, chains[i][v]);
    }
    for (int i = 0; i < kAtOnce && first + i < count; ++i) {
      float total = 0;
      for (float chain : sums[i]) total += chain;
      out[first + i] = total;
    }
  }
}

static void cosines(const float* row, const float* others, int64_t dim, const int32_t* chosen, int count, float* out) {
  several_cosines([=](int i) { return Factors{row, others + chosen[i] * dim}; }, dim, count, out);
}

static void rescore(const float* rows, const float* columns, int64_t dim, const Candidate* candidates, int count,
                    float* out) {
  const auto factors_of = [=](int i) {
    const Place place = candidates[i].place;
    return Factors{rows + place.row * dim, columns + place.column * dim};
  };
  several_cosines(factors_of, dim, count, out);
}

// What mix_dimensions can lose, as a share of the norm: three roundings of 2⁻²⁴ in each of ten stages at most.
constexpr float kMixingError = 0x1p-19f;

// The sizes of a centred row a, all squared.
struct SquaredSizes {
  float norm;        // |a|²
  float element;     // of its largest element
  float lane_share;  // of the largest share that a 16-bit lane gets of one stretch; 0 unless the format is narrow
};

template <const ByteFormat& kFormat>
static inline SquaredSizes measure_row(const float* centred, int64_t dim) {
  Vec squares{};
  Vec peak{};
  float lane_peak = 0;
  for (int64_t start = 0; start < dim; start += kRowAlignment) {
    Vec stretch{};  // this stretch's squares
    for (int64_t d = start; d < start + kRowAlignment; d += kLanes) {
      const Vec a = vector_at(centred + d);
      stretch += a * a;
      peak = peak > a * a ? peak : a * a;
    }
    squares += stretch;
    if constexpr (kFormat.narrow) {
      // One 16-bit lane gets the first two of every four dimensions, and the other lane the last two.
      for (int first = 0; first < kWordBytes; first += 2) {
        float share = 0;
        for (int i = first; i < kLanes; i += kWordBytes) share += stretch[i] + stretch[i + 1];
        lane_peak = share > lane_peak ? share : lane_peak;
      }
    }
  }
  return {/*norm=*/sum_of_lanes(squares), /*element=*/greatest_lane(peak), /*lane_share=*/lane_peak};
}

// The smallest scale at which the stored numbers, a / scale, keep the limits of the format.
template <const ByteFormat& kFormat>
static inline float choose_scale(const SquaredSizes& squared) {
  // Rounding a lane's 32 numbers adds at most √32/2 to their norm, and 178 + 2.83 < √32767.
  constexpr float kLaneNorm = 178;
  // This keeps the inverse finite, and covers squares that underflowed.
  constexpr float kLeastScale = 1e-15f;
  const float for_elements = __builtin_sqrtf(squared.element) / kFormat.limit;
  const float for_lanes = __builtin_sqrtf(squared.lane_share) / kLaneNorm;
  return greatest_lane(Vec{for_elements, for_lanes, kLeastScale});
}

template <const ByteFormat& kFormat>
static Bound<float> quantize(float* centred, int64_t dim, int8_t* bytes) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  constexpr float kRound = 0x1.8p23f;  // adding it and taking it away rounds to a whole number

  mix_dimensions(centred, dim);
  const SquaredSizes squared = measure_row<kFormat>(centred, dim);
  const float scale = choose_scale<kFormat>(squared);
  const float inverse = 1 / scale;
  Vec squared_errors{};
  for (int64_t d = 0; d < dim; d += kLanes) {
    const Vec a = vector_at(centred + d);
    const Vec stored = (a * inverse + kRound) - kRound;
    const Vec error = a - stored * scale;  // a - â
    const Bytes narrowed = __builtin_convertvector(__builtin_convertvector(stored, Ints), Bytes);
    std::memcpy(bytes + d, &narrowed, sizeof narrowed);
    squared_errors += error * error;
  }

  const float norm = __builtin_sqrtf(squared.norm) * kNormSlack;
  Bound<float> bound;
  bound.scale = scale;
  bound.offset = 0;
  bound.error = __builtin_sqrtf(sum_of_lanes(squared_errors)) * kNormSlack + kMixingError * norm;
  bound.norm = norm + bound.error;  // |â| ≤ |a| + |a - â|
  return bound;
}
