// Vector types and the operations that are the same on every instruction set, in the compiler's own vector
// arithmetic. Included inside an instruction set's namespace, after kLanes.

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));

struct Pair {
  Vec first, second;
};

inline Vec splat(float x) { return x - Vec{}; }

template <class V>
inline V load_unaligned(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline Pair load(const float* from) { return {load_unaligned<Vec>(from), load_unaligned<Vec>(from + kLanes)}; }

inline void store(float* to, Pair v) {
  std::memcpy(to, &v.first, sizeof(Vec));
  std::memcpy(to + kLanes, &v.second, sizeof(Vec));
}

// Even and odd elements, which takes no shuffle.
inline Pair load(const BFloat* from) {
  const Bits both = load_unaligned<Bits>(from);
  return {Vec(both << 16), Vec(both & 0xffff0000u)};
}

// Rounds to nearest, ties away from zero. A NaN stays one if its low 16 bits are clear, as they are in those
// from bfloat16 inputs and from arithmetic.
inline void store(BFloat* to, Pair v) {
  const Bits both = ((Bits(v.first) + 0x8000u) >> 16) | ((Bits(v.second) + 0x8000u) & 0xffff0000u);
  std::memcpy(to, &both, sizeof both);
}

// weight·value, or 0 where the weight is 0: a masked class adds nothing, though its log-ratio is not finite.
inline Vec times_or_zero(Vec weight, Vec value) { return weight * Vec(Bits(value) & Bits(weight != 0)); }

constexpr float kLog2e = 1.44269504f;

// 2ᶠ for |f| ≤ ½: the minimax polynomial with 2⁰ = 1 exactly. Its relative error is 9.2e-8.
inline Vec exp2_fraction(Vec f) {
  return ((((0.00132647273f * f + 0.00967151299f) * f + 0.0555073358f) * f + 0.240222424f) * f + 0.693147004f) * f +
         1.0f;
}

// eˣ for -88 ≤ x ≤ 0, and exactly 0 at -88. NaN stays NaN.
inline Vec exp_in_range(Vec x) {
  // Adding this rounds to a whole number and leaves that number's biased exponent in the low bits.
  constexpr float kRound = 0x1.8p23f + 127;
  const Vec rounded = x * kLog2e + kRound;
  return exp2_fraction(x * kLog2e - (rounded - kRound)) * Vec(Bits(rounded) << 23);
}
