// No intrinsics: the compiler lowers these vectors to NEON on Arm and to SSE2 on x86.
#include "simd/prelude.h"

namespace mnmt::portable {

constexpr int kLanes = 4;
#include "simd/vectors.h"

// Gives b where either is NaN.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

// From and to float16 in the low half of each lane.
inline Vec from_half(Bits half) {
  const Bits size = (half & 0x7fffu) << 13;
  const Bits normal = size + (112u << 23);
  const Bits subnormal = Bits(Vec(size + (113u << 23)) - 0x1p-14f);
  const Bits wide = size >= (31u << 23) ? size | (255u << 23) : size < (1u << 23) ? subnormal : normal;
  return Vec(wide | (half & 0x8000u) << 16);
}

inline Bits to_half(Vec v) {
  const Bits size = Bits(v) & 0x7fffffffu;
  const Bits normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;  // ties to even
  // Floats in [0.5, 1) are as far apart as float16's subnormals, so the addition does the rounding.
  const Bits subnormal = Bits(Vec(size) + 0.5f) - Bits(splat(0.5f));
  const Bits special = 0x7c00u | (Bits(v != v) & 0x200u);
  const Bits half = Vec(size) < 0x1p-14f ? subnormal : Vec(size) < 0x1p16f ? normal : special;
  return half | (Bits(v) >> 16 & 0x8000u);
}

inline Pair load(const Half* from) {
  const Bits both = load_unaligned<Bits>(from);
  return {from_half(both), from_half(both >> 16)};
}

inline void store(Half* to, Pair v) {
  const Bits both = to_half(v.first) | to_half(v.second) << 16;
  std::memcpy(to, &both, sizeof both);
}

#include "simd/steps.h"
// The loops come after what they use.
#include "add_norm/loops.h"
#include "attention/loops.h"
#include "best/loops.h"
#include "loss/loops.h"

}  // namespace mnmt::portable
