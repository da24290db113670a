// What mining's two AVX-512 paths share. Included inside each one's namespace.

constexpr int kLanes = 16;
#include "simd/vectors.h"
#ifdef MNMT_EMULATE_AVX512
#include "simd/avx512_emulated.h"
#endif

inline Vec fused(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline unsigned at_least(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
