// The rotation that rows get before they are rounded to bytes. Included inside an instruction set's namespace, after
// vectors.h. `dim` is a multiple of kMixedApart.

constexpr int kMixedApart = 16;  // dimensions mix with those that lie a multiple of this away

inline void flip_signs(float* a, int64_t dim) {
  constexpr uint64_t kSigns = 0x9e3779b97f4a7c15;
  for (int64_t d = 0; d < dim; d += kLanes) {
    const uint32_t sign = uint32_t(kSigns >> (d / kMixedApart & 63)) << 31;
    const Bits flipped = load_unaligned<Bits>(a + d) ^ sign;
    std::memcpy(a + d, &flipped, sizeof flipped);
  }
}

// Of the groups of kMixedApart dimensions, in runs of the largest power of two that divides their number.
inline void hadamard(float* a, int64_t dim) {
  constexpr float kRootOfHalf = 0.70710678f;
  for (int64_t half = kMixedApart; (dim & half) == 0; half *= 2) {
    for (int64_t start = 0; start < dim; start += 2 * half) {
      for (int64_t d = start; d < start + half; d += kLanes) {
        const Vec first = load_unaligned<Vec>(a + d);
        const Vec second = load_unaligned<Vec>(a + d + half);
        const Vec sum = (first + second) * kRootOfHalf;
        const Vec difference = (first - second) * kRootOfHalf;
        std::memcpy(a + d, &sum, sizeof sum);
        std::memcpy(a + d + half, &difference, sizeof difference);
      }
    }
  }
}

// Rotates `a` so that no dimension is much larger than the rest, since the largest sets the rounding of all. Both
// factors of a product get the same rotation, so the product stays. Some dimensions change sign first: otherwise the
// Hadamard transform would gather what all of them share.
inline void mix_dimensions(float* a, int64_t dim) {
  flip_signs(a, dim);
  hadamard(a, dim);
}

// The inverse.
inline void unmix_dimensions(float* a, int64_t dim) {
  hadamard(a, dim);
  flip_signs(a, dim);
}
