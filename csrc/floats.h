// The element types of tensors, and scalar conversions for the rare element that no vector loop handles.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace mnmt {

enum class Dtype { float32, float16, bfloat16 };

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float widen(float x) { return x; }
inline float widen(BFloat x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
inline float widen(Half x) {
  const int exponent = x.bits >> 10 & 31, fraction = x.bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? fraction * 0x1p-24f
                                     : bit_cast<float>((exponent + 112) << 23 | fraction << 13);
  return x.bits >> 15 ? -size : size;
}

inline float minus_infinity(float) { return -INFINITY; }
inline Half minus_infinity(Half) { return {0xfc00}; }
inline BFloat minus_infinity(BFloat) { return {0xff80}; }

// Calls body with a value of the element type.
template <class Body>
void with_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::float32:
      return body(float{});
    case Dtype::float16:
      return body(Half{});
    case Dtype::bfloat16:
      return body(BFloat{});
  }
}

}  // namespace mnmt
