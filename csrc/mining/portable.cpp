// Mining on any CPU; avx2.cpp says what each operation does.
// The tiles are float32: the compiler's own vectors have no product of bytes.
#include "mining/tiles.h"
#include "simd/prelude.h"

namespace mnmt::portable {

constexpr int kLanes = 4;
#include "simd/vectors.h"

// Arm fuses. An x86 too old for AVX2 cannot, so its cosines can differ from other chips' in the last bits.
inline Vec fused(Vec a, Vec b, Vec c) {
#ifdef __aarch64__
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

inline unsigned at_least(Vec a, Vec b) {
  const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

#include "mining/row_loops.h"
#include "mining/tile_loops.h"

const MiningLoops& mining_loops() {
  static constexpr MiningLoops loops{normalize, cosines, rescore, kFloatLoop, /*bytes=*/{}};
  return loops;
}

}  // namespace mnmt::portable
