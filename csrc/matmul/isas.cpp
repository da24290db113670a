// The product's loops, for each instruction set. They are apart from the other float loops because their tile needs
// every register, and spills under MNMT_INTERLEAVE.
#include "simd/prelude.h"

namespace mnmt::portable {
namespace product {
constexpr int kLanes = 4;
#include "matmul/loops.h"
}  // namespace product
ProductLoops product_loops() { return {product::pack, product::add_terms}; }
}  // namespace mnmt::portable

#ifdef __x86_64__
MNMT_BEGIN_TARGET("avx2,fma,f16c")
namespace mnmt::avx2 {
namespace product {
constexpr int kLanes = 8;
#include "matmul/loops.h"
}  // namespace product
ProductLoops product_loops() { return {product::pack, product::add_terms}; }
}  // namespace mnmt::avx2
MNMT_END_TARGET

MNMT_BEGIN_TARGET(MNMT_AVX512("avx512f"))
namespace mnmt::avx512 {
namespace product {
constexpr int kLanes = 16;
#include "matmul/loops.h"
}  // namespace product
ProductLoops product_loops() { return {product::pack, product::add_terms}; }
}  // namespace mnmt::avx512
MNMT_END_TARGET
#endif
