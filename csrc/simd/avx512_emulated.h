// For scripts/test-avx512-emulated: the three AVX-512 intrinsics in use, each as two of its AVX2 twin. The
// compiler splits all other 16-lane arithmetic itself. Included after vectors.h.

struct Halves {
  __m256 low, high;
};

inline Vec join(Halves halves) { return load_unaligned<Vec>(&halves); }

inline Vec _mm512_max_ps(Vec a, Vec b) {
  const auto x = load_unaligned<Halves>(&a), y = load_unaligned<Halves>(&b);
  return join({_mm256_max_ps(x.low, y.low), _mm256_max_ps(x.high, y.high)});
}

inline Vec _mm512_cvtph_ps(__m256i half) {
  return join({_mm256_cvtph_ps(_mm256_castsi256_si128(half)), _mm256_cvtph_ps(_mm256_extracti128_si256(half, 1))});
}

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(v, rounding)                                           \
  _mm256_set_m128i(_mm256_cvtps_ph(load_unaligned<Halves>(&v).high, rounding), \
                   _mm256_cvtps_ph(load_unaligned<Halves>(&v).low, rounding))
