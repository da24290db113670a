#ifdef __x86_64__
#include "simd/prelude.h"

MNMT_BEGIN_TARGET("avx2,fma,f16c")
MNMT_INTERLEAVE
namespace mnmt::avx2 {

constexpr int kLanes = 8;
#include "simd/vectors.h"

// Gives b where either is NaN.
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }

inline Pair load(const Half* from) {
  return {_mm256_cvtph_ps(load_unaligned<__m128i>(from)), _mm256_cvtph_ps(load_unaligned<__m128i>(from + kLanes))};
}

inline void store(Half* to, Pair v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v.first, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to + kLanes), _mm256_cvtps_ph(v.second, _MM_FROUND_TO_NEAREST_INT));
}

#include "simd/steps.h"
// The loops come after what they use.
#include "add_norm/loops.h"
#include "attention/loops.h"
#include "best/loops.h"
#include "loss/loops.h"

}  // namespace mnmt::avx2
MNMT_END_TARGET
#endif
