// What the decoder does to one row. Included inside an instruction set's namespace, after steps.h.

inline void normalize(const float* row, int64_t width, const float* gain, const float* shift, float* out) {
  Vec sum = {};
  for (int64_t column = 0; column < width; column += kStep) {
    const Pair v = load_step(row, column, width, 0.0f);
    sum += v.first + v.second;
  }
  const float mean = lane_sum(sum) / width;

  Vec squares = {};
  for (int64_t column = 0; column < width; column += kStep) {
    const Pair v = load_step(row, column, width, mean);
    squares += (v.first - mean) * (v.first - mean) + (v.second - mean) * (v.second - mean);
  }
  const float inverse_deviation = 1 / __builtin_sqrtf(lane_sum(squares) / width + kNormEpsilon);
  for (int64_t i = 0; i < width; ++i) out[i] = (row[i] - mean) * inverse_deviation * gain[i] + shift[i];
}

// x·Φ(x). erfc is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7.
inline void gelu(float* row, int64_t width) {
  for (int64_t column = 0; column < width; column += kLanes) {
    const Vec x = vec(row + column);
    const Vec z = max(x, -x) * 0.707106781f;
    const Vec t = 1 / (1 + 0.3275911f * z);
    Vec series = 1.061405429f * t - 1.453152027f;
    series = series * t + 1.421413741f;
    series = series * t - 0.284496736f;
    series = series * t + 0.254829592f;
    const Vec tail = 0.5f * series * t * exp(-z * z);  // Φ(-|x|)
    put(row + column, x * (x < 0 ? tail : 1 - tail));
  }
}

// x·σ(x).
inline void swish(float* row, int64_t width) {
  for (int64_t column = 0; column < width; column += kLanes) {
    const Vec x = vec(row + column);
    const Vec odds = exp(-max(x, -x));
    const Vec tail = odds / (1 + odds);  // σ(-|x|)
    put(row + column, x * (x < 0 ? tail : 1 - tail));
  }
}

// ---- Attention ----

// Lane i of the result is the sum of the lanes of vectors[i]. Each round halves the number of vectors.
template <int distance = kLanes / 2>
[[gnu::always_inline]] inline Vec sum_each(Vec (&vectors)[kLanes]) {
  if constexpr (distance == 0) {
    return vectors[0];
  } else {
    MNMT_UNROLL
    for (int i = 0; i < distance; ++i) {
      swap_corners<distance>(vectors[i], vectors[i + distance], EveryLane{});
      vectors[i] += vectors[i + distance];
    }
    return sum_each<distance / 2>(vectors);
  }
}

// The products of `size` columns of the query, from `start` on, with those of kLanes keys.
[[gnu::always_inline]] inline Vec dot_products(const float* query, const float* const (&keys)[kLanes], int64_t start,
                                               int64_t size) {
  Vec sums[kLanes];
  MNMT_UNROLL
  for (int j = 0; j < kLanes; ++j) sums[j] = Vec{};
  int64_t column = start;
  for (; column + kLanes <= start + size; column += kLanes) {
    MNMT_UNROLL
    for (int j = 0; j < kLanes; ++j) sums[j] += vec(query + column) * vec(keys[j] + column);
  }
  Vec products = sum_each(sums);
  for (; column < start + size; ++column) {
    float elements[kLanes];
    for (int j = 0; j < kLanes; ++j) elements[j] = keys[j][column];
    products += query[column] * vec(elements);
  }
  return products;
}

// In place, of whole vectors.
inline void softmax(float* scores, int64_t count) {
  Vec top = vec(scores);
  for (int64_t j = kLanes; j < count; j += kLanes) top = max(top, vec(scores + j));
  const float most = lane_max(top);
  Vec sum = {};
  for (int64_t j = 0; j < count; j += kLanes) {
    put(scores + j, exp(vec(scores + j) - most));
    sum += vec(scores + j);
  }
  const float share = 1 / lane_sum(sum);
  for (int64_t j = 0; j < count; j += kLanes) put(scores + j, vec(scores + j) * share);
}

// Writes kVectors vectors of the weighted sum of the values, from `column` on.
template <int kVectors>
[[gnu::always_inline]] inline void sum_values(const float* weights, Keys values, int64_t column, float* out) {
  Vec sums[kVectors];
  MNMT_UNROLL
  for (int v = 0; v < kVectors; ++v) sums[v] = Vec{};
  for (int64_t j = 0; j < values.count; ++j) {
    const float* value = values.rows[j] + values.offset + column;
    MNMT_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] += weights[j] * vec(value + v * kLanes);
  }
  MNMT_UNROLL
  for (int v = 0; v < kVectors; ++v) put(out + column + v * kLanes, sums[v]);
}

inline void attend(Heads heads, const float* query, Keys keys, float* scratch, float* out) {
  const int64_t padded = divide_up(keys.count, kLanes) * kLanes;  // `scratch` is [heads, padded]
  const float scale = 1 / __builtin_sqrtf(heads.size);
  for (int64_t first = 0; first < keys.count; first += kLanes) {
    const float* rows[kLanes];  // past the last key, the first stands in, and gets no weight
    for (int j = 0; j < kLanes; ++j) rows[j] = keys.rows[first + j < keys.count ? first + j : first] + keys.offset;
    const Ints is_real = lane_numbers() < int(keys.count - first);
    for (int64_t head = 0; head < heads.count; ++head) {
      const Vec scores = scale * dot_products(query, rows, head * heads.size, heads.size);
      put(scratch + head * padded + first, is_real ? scores : splat(-INFINITY));
    }
  }
  for (int64_t head = 0; head < heads.count; ++head) softmax(scratch + head * padded, padded);

  Keys values = keys;
  values.offset += heads.count * heads.size;
  for (int64_t head = 0; head < heads.count; ++head) {
    const float* weights = scratch + head * padded;
    const int64_t end = (head + 1) * heads.size;
    int64_t column = head * heads.size;
    for (; column + 4 * kLanes <= end; column += 4 * kLanes) sum_values<4>(weights, values, column, out);
    // The last vector may reach into the next head, which is written later, or into the room after the row.
    for (; column < end; column += kLanes) sum_values<1>(weights, values, column, out);
  }
}

// ---- Sampling ----

// The sum of the weights that reach `floor`, or with kCounts their number.
template <bool kCounts>
inline float measure(const float* weights, int64_t padded, float floor) {
  Pair sums = {};
  for (int64_t column = 0; column < padded; column += kStep) {
    const Pair v = load(weights + column);
    const Pair terms = kCounts ? Pair{splat(1), splat(1)} : v;
    sums.first += v.first >= floor ? terms.first : Vec{};
    sums.second += v.second >= floor ? terms.second : Vec{};
  }
  return lane_sum(sums.first + sums.second);
}

// The highest floor, up to 1, at which measure() still reaches `wanted`. Positive floats are ordered as their bits
// are, and those below 2 have 30 bits, so it is found bit by bit.
template <bool kCounts>
inline float highest_floor(const float* weights, int64_t padded, float wanted) {
  uint32_t floor = 0;
  for (uint32_t bit = 1u << 29; bit != 0; bit >>= 1)
    if (measure<kCounts>(weights, padded, bit_cast<float>(floor | bit)) >= wanted) floor |= bit;
  return __builtin_fminf(bit_cast<float>(floor), 1);
}

inline int64_t draw(const float* logits, int64_t count, Sampling sampling, uint32_t key, uint32_t step,
                    float* weights) {
  const int64_t padded = whole_steps(count);
  Vec top = splat(-INFINITY);
  for (int64_t column = 0; column < count; column += kStep) {
    const Pair v = load_step(logits, column, count, -INFINITY);
    top = max(top, max(v.first, v.second));
  }
  const float most = lane_max(top);
  for (int64_t column = 0; column < count; column += kStep) {
    const Pair v = load_step(logits, column, count, -INFINITY);
    put(weights + column, exp((v.first - most) / sampling.temperature));
    put(weights + column + kLanes, exp((v.second - most) / sampling.temperature));
  }

  float floor = 0;
  if (sampling.top_k > 0) floor = highest_floor</*kCounts=*/true>(weights, padded, sampling.top_k);
  if (sampling.top_p < 1) {
    const float total = measure</*kCounts=*/false>(weights, padded, floor);
    floor = highest_floor</*kCounts=*/false>(weights, padded, sampling.top_p * total);
  }

  const uint32_t start = mix(key + step * kHashStride);
  int64_t winner = -1;
  float best_speed = 0;
  for (int64_t column = 0; column < count; ++column) {
    const float uniform = ((mix(start + uint32_t(column) * kHashStride) >> 9) + 0.5f) * 0x1p-23f;
    // The wait is at least `uniform`, so nearly every column is ruled out without a logarithm.
    if (!(weights[column] > best_speed * uniform) || weights[column] < floor) continue;
    const float speed = weights[column] / -__builtin_log1pf(-uniform);
    if (speed > best_speed) {
      best_speed = speed;
      winner = column;
    }
  }
  return winner;
}

RowLoops row_loops() { return {normalize, gelu, swish, attend, draw}; }
