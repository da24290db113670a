// What `Loops` lists. Included inside an instruction set's namespace, after vectors.h and max().

#include "simd/rotation.h"
#include "simd/steps.h"
// After those.
#include "best/loops.h"

using decode::kBiasRow, decode::kScaleRow, decode::kSumRow, decode::kMeanRow, decode::kFirstWeightRow;
using decode::kLowWord, decode::kStepWord, decode::kShareWord, decode::kFirstByteWord;

constexpr float kRound = 0x1.8p23f;    // adding it rounds to a whole number, and leaves that in the low bits
constexpr float kLeastRange = 1e-30f;  // under it all is rounded to 0, so that no inverse overflows

inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
inline Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }

// Starts to fetch what lies `floats_ahead` of `at`. It may lie past the end: nothing is read.
inline void prefetch_line(const float* at, int64_t floats_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(at) + floats_ahead * sizeof(float)), 0, /*into L2*/ 2);
}

// The low bytes of four vectors, as one of words.
inline Vec words_of(Bits a, Bits b, Bits c, Bits d) {
  return Vec((a & 0xffu) | ((b << 8) & 0xff00u) | ((c << 16) & 0xff0000u) | (d << 24));
}

// Of x·inverse + offset, where the offset holds kRound, for the four vectors x that lie `apart`.
inline Vec rounded_words(const float* x, int64_t apart, Vec inverse, Vec offset) {
  const auto rounded = [&](int i) { return Bits(vec(x + i * apart) * inverse + offset); };
  return words_of(rounded(0), rounded(1), rounded(2), rounded(3));
}

// Calls body(element, word) for each vector of words in `count` elements that are grouped as kGroup says.
template <class Body>
inline void for_each_word(int64_t count, const Body& body) {
  for (int64_t group = 0; group < count; group += kGroup)
    for (int i = 0; i < kGroupWords; i += kLanes) body(group + i, group / 4 + i);
}

// ---- Unsigned bytes, the rows of a product ----

// A number is (byte - zero)·step, so that 0 is exact: most of a gradient is nearly that.
struct Unsigned {
  Vec step, inverse, zero;

  // For lowest ≤ 0 ≤ highest. The bytes reach levels + 1 at most.
  Unsigned(Vec lowest, Vec highest, float levels) {
    constexpr float kAboveATie = 0.01f;  // or the lowest might be rounded to -1
    const Vec range = highest - lowest;
    step = range / levels;
    inverse = range > kLeastRange ? levels / range : Vec{};
    zero = ((kAboveATie - lowest * inverse) + kRound) - kRound;
  }

  void describe(int lane, float share, float* row) const {
    row[kLowWord] = -zero[lane] * step[lane];
    row[kStepWord] = step[lane];
    row[kShareWord] = share;
  }
};

// The lowest and the highest so far, and 0.
struct Extremes {
  Vec lowest = {};
  Vec highest = {};

  void add(Vec x) {
    lowest = min(x, lowest);
    highest = max(x, highest);
  }
};

inline void round_row(const float* x, int64_t count, const Extremes& extremes, float levels, float share, float* out) {
  const Unsigned format(splat(-lane_max(-extremes.lowest)), splat(lane_max(extremes.highest)), levels);
  format.describe(0, share, out);
  for_each_word(count, [&](int64_t element, int64_t word) {
    put(out + kFirstByteWord + word, rounded_words(x + element, kGroupWords, format.inverse, format.zero + kRound));
  });
}

// ---- Signed bytes, the panels of a product ----

// One output's place in the first row of its panel. Its rows lie kStep apart.
inline float* column_of(float* panels, int64_t depth, int64_t output) {
  return panels + output / kStep * (kFirstWeightRow + depth) * kStep + output % kStep;
}

// What must not pass 127, among the four vectors of a word that lie `apart`. decode/int8.py says why pairs count.
inline Vec reach_of(const float* x, int64_t apart, bool is_narrow) {
  const Vec a = vec(x), b = vec(x + apart), c = vec(x + 2 * apart), d = vec(x + 3 * apart);
  const Vec alone = max(max(abs(a), abs(b)), max(abs(c), abs(d)));
  return is_narrow ? max(alone, max(abs(a + b), abs(c + d))) : alone;
}

inline Vec inverse_of(Vec reach) { return reach > kLeastRange ? 127 / reach : Vec{}; }

inline Ints sum_of_bytes(Vec words) {
  const Bits w = Bits(words);
  return (Ints(w << 24) >> 24) + (Ints(w << 16) >> 24) + (Ints(w << 8) >> 24) + (Ints(w) >> 24);
}

// Fills the header of a vector of outputs whose words are in place.
inline void describe_outputs(float* column, int64_t depth, Vec scale, Vec bias, Vec mean) {
  Ints sums = {};
  for (int64_t word = 0; word < depth; ++word) sums += sum_of_bytes(vec(column + (kFirstWeightRow + word) * kStep));
  put(column + kBiasRow * kStep, bias);
  put(column + kScaleRow * kStep, scale);
  put(column + kSumRow * kStep, __builtin_convertvector(sums, Vec));
  put(column + kMeanRow * kStep, mean);
}

// ---- Float32 ----

inline float dot(const float* a, const float* b, int64_t width) {
  Vec sums[4] = {};
  for (int64_t d = 0; d < width; d += 4 * kLanes) {
    MNMT_UNROLL for (int i = 0; i < 4; ++i) sums[i] += vec(a + d + i * kLanes) * vec(b + d + i * kLanes);
  }
  return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline void add_scaled(float* to, float factor, const float* from, int64_t width) {
  for (int64_t d = 0; d < width; d += kLanes) put(to + d, vec(to + d) + factor * vec(from + d));
}

inline void add_moments(const float* row, const float* pivot, int64_t width, float* sums, float* squares) {
  for (int64_t d = 0; d < width; d += kLanes) {
    const Vec x = vec(row + d) - vec(pivot + d);
    put(sums + d, vec(sums + d) + x);
    put(squares + d, vec(squares + d) + x * x);
  }
}

inline void best(const float* row, int64_t count, int64_t apart, int k, int64_t* classes) {
  Choice found[kMostBest];
  find_best(row, count, apart, k, found);
  for (int i = 0; i < k; ++i) classes[i] = found[i].column;
}

// ---- The logits ----

inline void round_class(const Layer& layer, int64_t number, float* row, bool is_narrow) {
  const int64_t width = layer.weight.width;
  add_scaled(row, -1, layer.mean, width);
  const float bias = dot(row, layer.centre, width) + (layer.bias ? layer.bias[number] : 0);
  for (int64_t d = 0; d < width; d += kLanes) put(row + d, vec(row + d) / vec(layer.balance + d));
  mix_dimensions(row, width);

  Vec reach = {};
  for_each_word(width, [&](int64_t d, int64_t) { reach = max(reach_of(row + d, kGroupWords, is_narrow), reach); });
  reach = splat(lane_max(reach));
  const Vec inverse = inverse_of(reach);
  float* column = column_of(layer.panels, width / 4, number);
  Ints sums = {};
  for_each_word(width, [&](int64_t d, int64_t first) {
    const Vec words = rounded_words(row + d, kGroupWords, inverse, splat(kRound));
    sums += sum_of_bytes(words);
    MNMT_UNROLL for (int i = 0; i < kLanes; ++i) {
      const uint32_t word = Bits(words)[i];
      std::memcpy(column + (kFirstWeightRow + first + i) * kStep, &word, sizeof word);
    }
  });
  column[kBiasRow * kStep] = bias;
  column[kScaleRow * kStep] = layer.scales[number] = reach[0] / 127;
  column[kSumRow * kStep] = lane_sum(__builtin_convertvector(sums, Vec));
  column[kMeanRow * kStep] = 1;
}

inline void round_state(const Layer& layer, const float* state, float* room, float* out) {
  const int64_t width = layer.weight.width;
  for (int64_t d = 0; d < width; d += kLanes)
    put(room + d, (vec(state + d) - vec(layer.centre + d)) * vec(layer.balance + d));
  mix_dimensions(room, width);
  Extremes extremes;
  for (int64_t d = 0; d < width; d += kLanes) extremes.add(vec(room + d));
  round_row(room, width, extremes, /*levels=*/254, /*share=*/dot(state, layer.mean, width), out);
}

// ---- The hidden states' gradient ----

inline void unround_gradient(const Layer& layer, float* gradient) {
  const int64_t width = layer.weight.width;
  unmix_dimensions(gradient, width);
  for (int64_t d = 0; d < width; d += kLanes) put(gradient + d, vec(gradient + d) * vec(layer.balance + d));
}

inline void turn_classes(const Layer& layer, Part classes, float* panels) {
  const int64_t width = layer.weight.width;
  const int64_t depth = classes.count / 4;
  const int64_t next_group = kGroup * (kFirstWeightRow + width / 4);
  for_each_word(classes.count, [&](int64_t number, int64_t class_word) {
    const float* from[4];  // the classes that will share words
    for (int i = 0; i < 4; ++i)
      from[i] = column_of(layer.panels, width / 4, classes.first + number + i * kGroupWords) + kFirstWeightRow * kStep;
    for_each_word(width, [&](int64_t d, int64_t word) {
      for (int byte = 0; byte < 4; ++byte) {
        Vec square[kLanes];  // at first [dimensions, words of classes]
        MNMT_UNROLL for (int j = 0; j < kLanes; ++j) {
          prefetch_line(from[byte] + (word + j) * kStep, next_group);
          const auto bytes = [&](int i) { return Bits(vec(from[i] + (word + j) * kStep)) >> (8 * byte); };
          square[j] = words_of(bytes(0), bytes(1), bytes(2), bytes(3));
        }
        transpose(square);
        float* to = column_of(panels, depth, d + byte * kGroupWords) + (kFirstWeightRow + class_word) * kStep;
        MNMT_UNROLL for (int j = 0; j < kLanes; ++j) {
          prefetch_line(to + j * kStep, kGroupWords * kStep);
          put(to + j * kStep, square[j]);
        }
      }
    });
  });
  for (int64_t d = 0; d < width; d += kLanes)
    describe_outputs(column_of(panels, depth, d), depth, /*scale=*/splat(1), /*bias=*/Vec{}, /*mean=*/Vec{});
}

// The layer's pairs were bounded along its dimensions, and not along its classes. So narrow sums take seven bits here.
inline float round_tail_row(const float* gradient, float floor, const float* scales, int64_t count, bool is_narrow,
                            const float* next, float* room, float* out) {
  Pair sums = {};
  Extremes extremes;
  for (int64_t i = 0; i < count; i += kStep) {
    prefetch_step(next, i);
    const Pair tail = {vec(gradient + i) - floor, vec(gradient + i + kLanes) - floor};
    const Pair scaled = {tail.first * vec(scales + i), tail.second * vec(scales + i + kLanes)};
    sums = {sums.first + tail.first, sums.second + tail.second};
    extremes.lowest = min(min(scaled.first, scaled.second), extremes.lowest);
    extremes.highest = max(max(scaled.first, scaled.second), extremes.highest);
    store(room + i, scaled);
  }
  round_row(room, count, extremes, /*levels=*/is_narrow ? 126 : 254, /*share=*/0, out);
  return lane_sum(sums.first + sums.second);
}

// ---- The weight's gradient. Here a word holds four adjacent rows. ----

inline void round_states(const Centred& hidden, const float* constant, bool is_narrow, float* panels) {
  const Rows unit = hidden.unit;
  const int64_t depth = decode::divide_up(unit.count, 4);
  for (int64_t d = 0; d < hidden.width; d += kLanes) {
    float four[4 * kLanes];
    const auto rows_of = [&](int64_t word) {
      for (int64_t row = 4 * word; row < 4 * word + 4; ++row)
        put(four + row % 4 * kLanes, row < unit.count ? vec(unit[row] + d) : Vec{});
      return four;
    };
    Vec reach = {};
    for (int64_t word = 0; word < depth; ++word) reach = max(reach_of(rows_of(word), kLanes, is_narrow), reach);
    const Vec inverse = inverse_of(reach);
    float* column = column_of(panels, depth, d);
    for (int64_t word = 0; word < depth; ++word)
      put(column + (kFirstWeightRow + word) * kStep, rounded_words(rows_of(word), kLanes, inverse, splat(kRound)));
    describe_outputs(column, depth, reach / 127, vec(constant + d), vec(hidden.centre + d));
  }
}

inline void round_tail_columns(const Tail& tail, const float* norms, Part classes, float* room, Rows out) {
  constexpr int kVectors = kColumnTile / kLanes;
  constexpr int kRowsAhead = 16;  // they lie too far apart for the hardware's prefetcher
  const int64_t rows = tail.gradient.count;
  const int64_t padded_rows = decode::divide_up(rows, kGroup) * kGroup;
  const int64_t vectors = decode::divide_up(classes.count, kLanes);

  Vec sums[kVectors] = {};
  Extremes extremes[kVectors];
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = tail.gradient[row] + classes.first;
    const int64_t ahead = row + kRowsAhead < rows ? kRowsAhead * tail.gradient.stride
                                                  : (kRowsAhead - rows) * tail.gradient.stride + kColumnTile;
    const float floor = tail.floor[row];
    const float norm = norms[row];
    MNMT_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (v >= vectors) break;
      prefetch_line(from + v * kLanes, ahead);
      const Vec x = vec(from + v * kLanes) - floor;
      sums[v] += x;
      extremes[v].add(x * norm);
      put(room + row * kColumnTile + v * kLanes, x * norm);
    }
  }
  std::memset(room + rows * kColumnTile, 0, (padded_rows - rows) * kColumnTile * sizeof(float));

  for (int v = 0; v < vectors; ++v) {
    const Unsigned format(extremes[v].lowest, extremes[v].highest, /*levels=*/254);
    for (int lane = 0; lane < kLanes; ++lane) format.describe(lane, sums[v][lane], out[v * kLanes + lane]);
    for (int64_t word = 0; 4 * word < rows; word += kLanes) {
      Vec square[kLanes];  // at first [words of rows, classes]
      MNMT_UNROLL for (int j = 0; j < kLanes; ++j) {
        const float* four = room + 4 * (word + j) * kColumnTile + v * kLanes;
        square[j] = rounded_words(four, kColumnTile, format.inverse, format.zero + kRound);
      }
      transpose(square);
      MNMT_UNROLL for (int j = 0; j < kLanes; ++j) put(out[v * kLanes + j] + kFirstByteWord + word, square[j]);
    }
  }
}

Loops loops() {
  return {dot,         add_scaled,       add_moments,  best,           round_class,
          round_state, unround_gradient, turn_classes, round_tail_row, round_states,
          round_tail_columns};
}
