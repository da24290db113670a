// The loss's vector loops. Each instruction set includes this file inside its own namespace, after steps.h.

// The last columns of a block, padded with -inf to a whole step.
template <class T>
inline Pair load_rest(const T* from, int count) {
  return load_rest(from, count, minus_infinity(T{}));
}

inline double total(Vec v) {
  double sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

// Passes over NaN, which the sums then meet.
template <class T>
inline float largest(const T* row, int count) {
  Vec top[4] = {splat(-FLT_MAX), splat(-FLT_MAX), splat(-FLT_MAX), splat(-FLT_MAX)};
  int i = 0;
  for (; i + 2 * kStep <= count; i += 2 * kStep) {
    const Pair v = load(row + i), w = load(row + i + kStep);
    top[0] = max(v.first, top[0]), top[1] = max(v.second, top[1]);
    top[2] = max(w.first, top[2]), top[3] = max(w.second, top[3]);
  }
  for (; i < count; i += kStep) {
    const Pair v = load_rest(row + i, count - i);
    top[0] = max(v.first, top[0]), top[1] = max(v.second, top[1]);
  }
  return lane_max(max(max(top[0], top[1]), max(top[2], top[3])));
}

struct Lanes {
  Vec exp = {}, shifted = {}, cross = {};
};

template <unsigned work>
[[gnu::always_inline]] inline void accumulate(Vec x, Vec y, Lanes& a, Lanes& b) {
  const Vec exp_x = exp(x);
  a.exp += exp_x;
  if constexpr (work & SMOOTH_A) a.shifted += x;
  if constexpr (work & KL_AB) a.cross += times_or_zero(exp_x, x - y);
  if constexpr (work & PAIRED) {
    const Vec exp_y = exp(y);
    b.exp += exp_y;
    if constexpr (work & SMOOTH_B) b.shifted += y;
    if constexpr (work & KL_BA) b.cross -= times_or_zero(exp_y, x - y);
  }
}

template <class T, unsigned work>
Summary summarize(const T* a, const T* b, int count) {
  constexpr bool paired = work & PAIRED;
  const float max_a = largest(a, count), max_b = paired ? largest(b, count) : 0;
  Lanes lanes_a, lanes_b;
  int i = 0;
  for (; i + kStep <= count; i += kStep) {
    // The hardware's prefetcher stands still while the sums reread a block, so the loop asks for the next one.
    prefetch_step(a + i, count);
    if constexpr (paired) prefetch_step(b + i, count);
    const Pair va = load(a + i), vb = paired ? load(b + i) : va;
    accumulate<work>(va.first - max_a, vb.first - max_b, lanes_a, lanes_b);
    accumulate<work>(va.second - max_a, vb.second - max_b, lanes_a, lanes_b);
  }
  double rest_a = 0, rest_b = 0;
  if (i < count) {
    // The padding adds nothing to the other sums, but would make Σ x infinite.
    constexpr unsigned unsmoothed = work & ~(SMOOTH_A | SMOOTH_B);
    const Pair va = load_rest(a + i, count - i), vb = paired ? load_rest(b + i, count - i) : va;
    accumulate<unsmoothed>(va.first - max_a, vb.first - max_b, lanes_a, lanes_b);
    accumulate<unsmoothed>(va.second - max_a, vb.second - max_b, lanes_a, lanes_b);
    for (; i < count; ++i) {
      if constexpr (work & SMOOTH_A) rest_a += widen(a[i]) - max_a;
      if constexpr (work & SMOOTH_B) rest_b += widen(b[i]) - max_b;
    }
  }
  return {{max_a, total(lanes_a.exp), total(lanes_a.shifted) + rest_a, total(lanes_a.cross)},
          {max_b, total(lanes_b.exp), total(lanes_b.shifted) + rest_b, total(lanes_b.cross)}};
}

// One side's gradient. `own_kl`: there is a KL from this side; `other_kl`: there is one from the other.
template <bool own_kl, bool other_kl>
[[gnu::always_inline]] inline Vec side_gradient(Vec own, Vec other, const Slope& slope, float other_max) {
  const Vec x = own - slope.max, y = other - other_max;
  Vec gradient = -splat(slope.uniform);
  if constexpr (own_kl) {
    gradient += times_or_zero(exp(x), slope.own + slope.cross * (x - y));
  } else {
    gradient += exp(x) * slope.own;
  }
  if constexpr (other_kl) gradient -= exp(y) * slope.other;
  return gradient;
}

// The compiler shares the exponentials between the sides, and drops all that `flags` does not ask for.
template <class T, unsigned flags>
void gradient(const T* a, const T* b, T* grad_a, T* grad_b, int count, int64_t target, const Slope& slope_a,
              const Slope& slope_b) {
  constexpr bool kl_ab = flags & KL_AB, kl_ba = flags & KL_BA, paired = kl_ab || kl_ba || (flags & GRAD_B);
  const Slope sa = slope_a, sb = slope_b;  // copies, which no store can alias
  const auto of_a = side_gradient<kl_ab, kl_ba>;
  const auto of_b = side_gradient<kl_ba, kl_ab>;
  int i = 0;
  for (; i + kStep <= count; i += kStep) {
    prefetch_step(a + i, 512);
    if constexpr (paired) prefetch_step(b + i, 512);
    const Pair va = load(a + i), vb = paired ? load(b + i) : va;
    if constexpr (flags & GRAD_A)
      store(grad_a + i, {of_a(va.first, vb.first, sa, sb.max), of_a(va.second, vb.second, sa, sb.max)});
    if constexpr (flags & GRAD_B)
      store(grad_b + i, {of_b(vb.first, va.first, sb, sa.max), of_b(vb.second, va.second, sb, sa.max)});
  }
  if (const int rest = count - i) {
    const Pair va = load_rest(a + i, rest), vb = paired ? load_rest(b + i, rest) : va;
    if constexpr (flags & GRAD_A)
      store_rest(grad_a + i, rest, {of_a(va.first, vb.first, sa, sb.max), of_a(va.second, vb.second, sa, sb.max)});
    if constexpr (flags & GRAD_B)
      store_rest(grad_b + i, rest, {of_b(vb.first, va.first, sb, sa.max), of_b(vb.second, va.second, sb, sa.max)});
  }
  if (0 <= target && target < count) {
    if constexpr (flags & GRAD_A) store_rest(grad_a + target, 1, {splat(sa.target), splat(sa.target)});
    if constexpr (flags & GRAD_B) store_rest(grad_b + target, 1, {splat(sb.target), splat(sb.target)});
  }
}

// Turns run-time flags into template arguments. Flags that a loop ignores select the same instance.
template <class T, unsigned... flags>
BlockKernels<T> choose(unsigned work, unsigned outputs, std::integer_sequence<unsigned, flags...>) {
  constexpr unsigned kl = KL_AB | KL_BA;
  constexpr std::array summaries{summarize < T, (flags & PAIRED) ? flags : flags & SMOOTH_A > ...};
  constexpr std::array gradients{gradient<T, flags&(kl | GRAD_A | GRAD_B)>...};
  return {summaries[work % STATS], gradients[(work & kl) | outputs]};
}

template <class T>
BlockKernels<T> block_kernels(unsigned work, unsigned outputs) {
  return choose<T>(work, outputs, std::make_integer_sequence<unsigned, STATS>{});
}

template BlockKernels<float> block_kernels(unsigned, unsigned);
template BlockKernels<Half> block_kernels(unsigned, unsigned);
template BlockKernels<BFloat> block_kernels(unsigned, unsigned);
