// Mining on AVX2. Each instruction set defines these few operations, and then includes the loops that use them.
#ifdef __x86_64__
#include "mining/tiles.h"
#include "simd/prelude.h"

MNMT_BEGIN_TARGET("avx2,fma,f16c")
namespace mnmt::avx2 {

constexpr int kLanes = 8;
#include "simd/vectors.h"

// a·b + c, rounded once.
inline Vec fused(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

// Bit i tells whether a[i] ≥ b[i].
inline unsigned at_least(Vec a, Vec b) { return _mm256_movemask_ps(Vec(a >= b)); }

// Two products of (90 + 90)·90 do not saturate 16 bits.
constexpr ByteFormat kBytes{/*limit=*/90, /*bias=*/90, /*narrow=*/true};
using ByteSums = Shorts;

// Each word of `row` holds the same four unsigned bytes, and each word of `columns` one column's four signed ones.
inline void add_products(Shorts& sums, Ints row, Ints columns) {
  sums += Shorts(_mm256_maddubs_epi16(__m256i(row), __m256i(columns)));
}

// Adds each column's two 16-bit sums.
inline Ints widen_sums(Shorts sums) { return Ints(_mm256_madd_epi16(__m256i(sums), __m256i(Shorts{} + 1))); }

#include "mining/row_loops.h"
#include "mining/tile_loops.h"
// After those.
#include "mining/byte_loops.h"

const MiningLoops& mining_loops() {
  static constexpr MiningLoops loops{normalize, cosines, rescore, kFloatLoop, kByteLoop};
  return loops;
}

}  // namespace mnmt::avx2
MNMT_END_TARGET
#endif
