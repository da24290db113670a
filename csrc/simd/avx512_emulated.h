// For scripts/test-avx512-emulated: the AVX-512 intrinsics in use, lane by lane as Intel's guide defines them, or
// as two of their AVX2 twin. The compiler splits all other 16-lane arithmetic itself. Included after vectors.h.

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

inline Vec _mm512_fmadd_ps(Vec a, Vec b, Vec c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

#undef _mm512_cmp_ps_mask
inline unsigned _mm512_cmp_ps_mask(Vec a, Vec b, int /* _CMP_GE_OQ */) {
  unsigned mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (a[i] >= b[i]) << i;
  return mask;
}

// The sum of `count` products of a's unsigned bytes and b's signed ones.
inline int byte_products(const __m512i& a, const __m512i& b, int first, int count) {
  int sum = 0;
  for (int i = first; i < first + count; ++i)
    sum += reinterpret_cast<const uint8_t*>(&a)[i] * reinterpret_cast<const int8_t*>(&b)[i];
  return sum;
}

inline Shorts emulated_maddubs(__m512i a, __m512i b) {
  Shorts out;
  for (int i = 0; i < 32; ++i) {
    const int sum = byte_products(a, b, 2 * i, 2);
    out[i] = sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum;
  }
  return out;
}

inline Ints emulated_madd(__m512i a, __m512i b) {
  Ints out;
  const Shorts x = Shorts(a), y = Shorts(b);
  for (int i = 0; i < 16; ++i)
    out[i] = int16_t(x[2 * i]) * int16_t(y[2 * i]) + int16_t(x[2 * i + 1]) * int16_t(y[2 * i + 1]);
  return out;
}

inline Ints emulated_dpbusd(__m512i sums, __m512i a, __m512i b) {
  Ints out = Ints(sums);
  for (int i = 0; i < 16; ++i) out[i] += byte_products(a, b, 4 * i, 4);
  return out;
}

#define _mm512_maddubs_epi16 emulated_maddubs
#define _mm512_madd_epi16 emulated_madd
#define _mm512_dpbusd_epi32 emulated_dpbusd
