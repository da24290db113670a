// Mining on AVX-512; avx2.cpp says what each operation does.
// With VNNI, one instruction adds 64 products of bytes. Without, two do, into 16 bits.
#ifdef __x86_64__
#include "mining/tiles.h"
#include "simd/prelude.h"

MNMT_BEGIN_TARGET(MNMT_AVX512("avx512f,avx512bw"))
namespace mnmt::avx512 {

#include "mining/avx512.h"

// Two products of (90 + 90)·90 do not saturate 16 bits.
constexpr ByteFormat kBytes{/*limit=*/90, /*bias=*/90, /*narrow=*/true};
using ByteSums = Shorts;

inline void add_products(Shorts& sums, Ints row, Ints columns) {
  sums += Shorts(_mm512_maddubs_epi16(__m512i(row), __m512i(columns)));
}

inline Ints widen_sums(Shorts sums) { return Ints(_mm512_madd_epi16(__m512i(sums), __m512i(Shorts{} + 1))); }

#include "mining/row_loops.h"
#include "mining/tile_loops.h"
// After those.
#include "mining/byte_loops.h"

const MiningLoops& mining_loops() {
  static constexpr MiningLoops loops{normalize, cosines, rescore, kFloatLoop, kByteLoop};
  return loops;
}

}  // namespace mnmt::avx512
MNMT_END_TARGET

MNMT_BEGIN_TARGET(MNMT_AVX512("avx512f,avx512bw,avx512vnni"))
namespace mnmt::avx512_vnni {

#include "mining/avx512.h"

constexpr ByteFormat kBytes{/*limit=*/127, /*bias=*/127, /*narrow=*/false};
using ByteSums = Ints;

inline void add_products(Ints& sums, Ints row, Ints columns) {
#ifdef MNMT_EMULATE_AVX512
  sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(row), __m512i(columns)));
#else  // around the intrinsic, GCC copies each sum to another register and back
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(row), "v"(columns));
#endif
}

inline Ints widen_sums(Ints sums) { return sums; }

#include "mining/row_loops.h"
#include "mining/tile_loops.h"
// After those.
#include "mining/byte_loops.h"

const MiningLoops& mining_loops() {
  static constexpr MiningLoops loops{normalize, cosines, rescore, kFloatLoop, kByteLoop};
  return loops;
}

}  // namespace mnmt::avx512_vnni
MNMT_END_TARGET
#endif
