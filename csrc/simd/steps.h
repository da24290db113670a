// What the float loops share. An instruction set includes this inside its namespace, after defining kLanes, Vec, Pair,
// splat, max, times_or_zero, load and store; and then the loops, which are written once.
//
// A step takes a Pair of vectors from a row. load() may permute its lanes, as long as store() undoes it.

constexpr int kStep = 2 * kLanes;

inline int64_t whole_steps(int64_t count) { return (count + kStep - 1) / kStep * kStep; }

inline Vec vec(const float* from) { return load_unaligned<Vec>(from); }
inline void put(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// The address may lie past the tensor's end: nothing is read.
template <class T>
inline void prefetch_step(const T* at, int64_t elements_ahead) {
  for (size_t byte = 0; byte < kStep * sizeof(T); byte += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(at) + elements_ahead * sizeof(T) + byte), 0, 2);
}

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

template <class T>
inline void store_step(T* row, int64_t column, int64_t count, Pair values) {
  column + kStep <= count ? store(row + column, values) : store_rest(row + column, count - column, values);
}

inline Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// The named lanes of a and b, where b's are numbered on from a's.
template <int... lane>
inline Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, lane...);
#else
  return __builtin_shuffle(a, b, Ints{lane...});
#endif
}

// Whether load() gives the even elements and then the odd ones. Only the portable code does so for float16.
template <class T>
constexpr bool kLoadsEvenAndOdd = std::is_same_v<T, BFloat> || (std::is_same_v<T, Half> && kLanes == 4);

template <int... lane>
inline Pair zip(Pair v, std::integer_sequence<int, lane...>) {
  return {shuffle<(lane / 2 + lane % 2 * kLanes)...>(v.first, v.second),
          shuffle<((lane + kLanes) / 2 + lane % 2 * kLanes)...>(v.first, v.second)};
}

template <int... lane>
inline Pair unzip(Pair v, std::integer_sequence<int, lane...>) {
  return {shuffle<(2 * lane)...>(v.first, v.second), shuffle<(2 * lane + 1)...>(v.first, v.second)};
}

// For loops that mix element types: these undo what load() permuted, and prepare for what store() will.
template <class T>
inline Pair to_column_order(Pair v) {
  return kLoadsEvenAndOdd<T> ? zip(v, std::make_integer_sequence<int, kLanes>{}) : v;
}

template <class T>
inline Pair from_column_order(Pair v) {
  return kLoadsEvenAndOdd<T> ? unzip(v, std::make_integer_sequence<int, kLanes>{}) : v;
}

// One stage of a transposition: swaps the `distance`-wide blocks that lie off the diagonal of two rows.
template <int distance, int... lane>
[[gnu::always_inline]] inline void swap_corners(Vec& upper, Vec& lower, std::integer_sequence<int, lane...>) {
  const Vec left = shuffle<(lane & distance ? kLanes + lane - distance : lane)...>(upper, lower);
  lower = shuffle<(lane & distance ? kLanes + lane : lane + distance)...>(upper, lower);
  upper = left;
}

template <int distance = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Vec (&square)[kLanes]) {
  if constexpr (distance > 0) {
    MNMT_UNROLL
    for (int i = 0; i < kLanes; ++i)
      if (!(i & distance))
        swap_corners<distance>(square[i], square[i + distance], std::make_integer_sequence<int, kLanes>{});
    transpose<distance / 2>(square);
  }
}

// Lane i of the result is lane i ^ distance.
template <int distance, int... lane>
inline Vec exchange(Vec v, std::integer_sequence<int, lane...>) {
  return shuffle<(lane ^ distance)...>(v, v);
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
