// The loops that round the loss's factors, for each instruction set. simd/prelude.h says how they are put together.
#include "loss/bytes/bytes.h"
#include "simd/prelude.h"

namespace mnmt::bytes::portable {
constexpr int kLanes = 4;
#include "simd/vectors.h"

// Gives b where either is NaN.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

#include "loss/bytes/loops.h"
}  // namespace mnmt::bytes::portable

#ifdef __x86_64__
MNMT_BEGIN_TARGET("avx2,fma,f16c")
namespace mnmt::bytes::avx2 {
constexpr int kLanes = 8;
#include "simd/vectors.h"

inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }

#include "loss/bytes/loops.h"
}  // namespace mnmt::bytes::avx2
MNMT_END_TARGET

MNMT_BEGIN_TARGET(MNMT_AVX512("avx512f"))
namespace mnmt::bytes::avx512 {
constexpr int kLanes = 16;
#include "simd/vectors.h"
#ifdef MNMT_EMULATE_AVX512
#include "simd/avx512_emulated.h"
#endif

inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }

#include "loss/bytes/loops.h"
}  // namespace mnmt::bytes::avx512
MNMT_END_TARGET
#endif
