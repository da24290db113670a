// Mining's loops over single rows. Included inside an instruction set's namespace, after `fused` and kBytes.

constexpr int kChainVectors = kChains / kLanes;

inline Vec at(const float* from) { return load_unaligned<Vec>(from); }
inline void put(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }
inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }

inline float sum(Vec v) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += v[lane];
  return total;
}

inline float largest(Vec v) {
  float most = v[0];
  for (int lane = 1; lane < kLanes; ++lane) most = v[lane] > most ? v[lane] : most;
  return most;
}

// In double precision, where no float's square overflows or is rounded.
static void normalize(const float* __restrict row, int64_t dim, float* __restrict unit) {
  double squares[kChains] = {}, total = 0;
  int64_t d = 0;
  for (; d + kChains <= dim; d += kChains)
    for (int c = 0; c < kChains; ++c) squares[c] += double{row[d + c]} * row[d + c];
  for (; d < dim; ++d) total += double{row[d]} * row[d];
  for (double square : squares) total += square;
  const double factor = 1 / __builtin_sqrt(total);
  for (d = 0; d < dim; ++d) unit[d] = row[d] * factor;
  for (; d % kRowAlignment; ++d) unit[d] = 0;
}

// Several at once, while the next ones are fetched: the chosen rows lie anywhere in memory.
static void cosines(const float* row, const float* others, int64_t dim, const int32_t* chosen, int count, float* out) {
  constexpr int kAtOnce = kLanes == 4 ? 2 : 4;
  const auto other = [&](int i) { return others + chosen[i < count ? i : count - 1] * dim; };
  for (int first = 0; first < count; first += kAtOnce) {
    const float *now[kAtOnce], *next[kAtOnce];
    for (int i = 0; i < kAtOnce; ++i) now[i] = other(first + i), next[i] = other(first + kAtOnce + i);
    Vec chains[kAtOnce][kChainVectors] = {};
    for (int64_t d = 0; d < dim; d += kChains) {
      MNMT_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        __builtin_prefetch(next[i] + d, 0, 2);
        MNMT_UNROLL for (int v = 0; v < kChainVectors; ++v) {
          chains[i][v] = fused(at(row + d + v * kLanes), at(now[i] + d + v * kLanes), chains[i][v]);
        }
      }
    }
    float sums[kAtOnce][kChains];
    MNMT_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      MNMT_UNROLL for (int v = 0; v < kChainVectors; ++v) put(sums[i] + v * kLanes, chains[i][v]);
    }
    for (int i = 0; i < kAtOnce && first + i < count; ++i) {
      float total = 0;
      for (float chain : sums[i]) total += chain;
      out[first + i] = total;
    }
  }
}

static Bound<float> quantize(const float* row, const float* centre, int64_t dim, float* centred, int8_t* bytes) {
  Vec squares{}, peak{};
  float lane_peak = 0;
  for (int64_t start = 0; start < dim; start += kRowAlignment) {
    Vec stretch{};
    for (int64_t d = start; d < start + kRowAlignment; d += kLanes) {
      const Vec a = at(row + d) - at(centre + d);
      put(centred + d, a);
      stretch += a * a;
      peak = larger(peak, a * a);
    }
    squares += stretch;
    for (int lane = 0; kBytes.narrow && lane < 4; lane += 2) {  // a 16-bit lane sees two of every four dimensions
      float share = 0;
      for (int i = lane; i < kLanes; i += 4) share += stretch[i] + stretch[i + 1];
      lane_peak = share > lane_peak ? share : lane_peak;
    }
  }
  // Rounding 32 numbers adds at most √32/2 to their norm, and 178 + 2.83 < √32767. The least scale keeps the
  // inverse finite, and covers squares that underflowed.
  const float scale =
      largest(Vec{__builtin_sqrtf(largest(peak)) / kBytes.limit, __builtin_sqrtf(lane_peak) / 178, 1e-15f});
  const float inverse = 1 / scale;
  Vec errors{};
  for (int64_t d = 0; d < dim; d += kLanes) {
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
    const Vec a = at(centred + d), whole = (a * inverse + 0x1.8p23f) - 0x1.8p23f, error = a - whole * scale;
    const Bytes narrowed = __builtin_convertvector(__builtin_convertvector(whole, Ints), Bytes);
    std::memcpy(bytes + d, &narrowed, sizeof narrowed);
    errors += error * error;
  }
  const float error = __builtin_sqrtf(sum(errors)) * kNormSlack;
  return {scale, 0, __builtin_sqrtf(sum(squares)) * kNormSlack + error, error};
}
