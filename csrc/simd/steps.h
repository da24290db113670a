// What the float loops share. An instruction set includes this inside its namespace, after defining kLanes, Vec, Pair,
// splat, max, times_or_zero, load and store; and then the loops, which are written once.
//
// A step takes a Pair of vectors from a row. load() may permute its lanes, as long as store() undoes it.

constexpr int kStep = 2 * kLanes;

inline Vec exp(Vec x) { return exp_in_range(max(splat(-88), x)); }

// A row's last columns, padded to a whole step.
template <class T>
inline Pair load_rest(const T* from, int count, T padding) {
  T padded[kStep];
  for (int i = 0; i < kStep; ++i) padded[i] = i < count ? from[i] : padding;
  return load(padded);
}

// The step at `column` of a row of `count`, whole or padded.
template <class T>
inline Pair load_step(const T* row, int64_t column, int64_t count, T padding) {
  return column + kStep <= count ? load(row + column) : load_rest(row + column, count - column, padding);
}

template <class T>
inline void store_rest(T* to, int count, Pair values) {
  T padded[kStep];
  store(padded, values);
  std::memcpy(to, padded, count * sizeof(T));
}

inline Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Lane i of the result is lane i ^ distance.
template <int distance, int... lane>
inline Vec exchange(Vec v, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (lane ^ distance)...);
#else
  return __builtin_shuffle(v, Ints{(lane ^ distance)...});
#endif
}

template <bool largest, int distance = kLanes / 2>
inline float across_lanes(Vec v) {
  if constexpr (distance == 0) {
    return v[0];
  } else {
    const Vec other = exchange<distance>(v, std::make_integer_sequence<int, kLanes>{});
    return across_lanes<largest, distance / 2>(largest ? max(v, other) : v + other);
  }
}

inline float lane_sum(Vec v) { return across_lanes<false>(v); }
inline float lane_max(Vec v) { return across_lanes<true>(v); }
