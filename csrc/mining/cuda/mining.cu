#include "mining/cuda/mining.h"

#ifndef MNMT_EMULATE_CUDA  // the tests run these kernels on a CPU, and bring their own launch
#include "mining/cuda/launch.cuh"
#endif

namespace mnmt::cuda {
namespace {

constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kThreads = 256;

// A block of select_lines has a warp for each of kLines rows or columns, and stages kChunk values of each at a time.
constexpr int kLines = 16, kChunk = 512;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Each half of the warp computes one cosine, a lane to a chain. All 32 lanes must call it.
__device__ float half_warp_cosine(const float* __restrict__ x, const float* __restrict__ y, int dim) {
  float chain = 0, total = 0;
#pragma unroll 8
  for (int d = threadIdx.x % kChains; d < dim; d += kChains) chain = fmaf(x[d], y[d], chain);
#pragma unroll
  for (int c = 0; c < kChains; ++c) total += __shfl_sync(kAllLanes, chain, c, kChains);
  return total;
}

// A warp's view of one row's neighbours. Only lane 0 touches them in memory, and every lane holds the k-th.
class Neighbours {
 public:
  __device__ Neighbours(Key* best, int k) : best_(best), k_(k) { add(kNoKey); }

  __device__ bool may_take(float upper, int64_t index) const { return make_key(upper, index) > last_; }

  // Takes lane 0's key.
  __device__ void add(Key key) {
    if (threadIdx.x % 32 == 0) {
      offer(best_, k_, key);
      last_ = best_[k_ - 1];
    }
    last_ = __shfl_sync(kAllLanes, last_, 0);
  }

 private:
  Key* const best_;
  const int k_;
  Key last_ = kNoKey;
};

// `own` is the tile's columns with kColumns, and otherwise its rows.
template <bool kColumns>
__global__ void __launch_bounds__(kLines * 32) select_lines(Tile tile, Side own, Side other, int dim, int k) {
  __shared__ float staged[kLines][kChunk + 2];  // the padding spreads a transposing warp over all banks
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int64_t first = int64_t{blockIdx.x} * kLines, line = first + warp;
  const bool real = line < own.count, bounded = tile.x_bounds;  // each the same in all of a warp
  const Bound<float> bound = real && bounded ? (kColumns ? tile.y_bounds : tile.x_bounds)[line] : Bound<float>{};
  const Bound<float>* const other_bounds = kColumns ? tile.x_bounds : tile.y_bounds;

  for (int64_t start = 0; start < other.count; start += kChunk) {
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < kChunk / 32; ++pass) {  // neighbouring threads read neighbouring values
      const int l = kColumns ? threadIdx.x % kLines : warp;
      const int at = pass * 32 + (kColumns ? threadIdx.x / kLines : lane);
      const int64_t i = first + l, j = start + at;
      const bool inside = i < own.count && j < other.count;
      staged[l][at] = inside ? tile.values[kColumns ? j * tile.stride + i : i * tile.stride + j] : 0;
    }
    __syncthreads();
    if (!real) continue;

    Neighbours neighbours(own.best + line * k, k);
    for (int at = 0; at < kChunk && start + at < other.count; at += 32) {
      const int64_t base = start + at, j = base + lane;
      bool waiting = j < other.count;
      float value = staged[warp][at + lane];
      if (waiting && bounded) to_upper_bound(value, bound, other_bounds[j]);
      while (const unsigned hits = __ballot_sync(kAllLanes, waiting && neighbours.may_take(value, other.first + j))) {
        const int hit = __ffs(hits) - 1;
        const float cosine = bounded ? half_warp_cosine(own.rows + line * dim, other.rows + (base + hit) * dim, dim)
                                     : __shfl_sync(kAllLanes, value, hit);
        neighbours.add(make_key(cosine, other.first + base + hit));
        waiting &= lane > hit;
      }
    }
  }
}

// A thread computes 4 × 4 cosines, and a block 64 × 64.
__global__ void __launch_bounds__(kThreads, 2)
    float_products(const float4* __restrict__ x, int64_t row_quads, const float4* __restrict__ y, int64_t column_quads,
                   int dim, float4* __restrict__ out) {
  const int64_t across = (column_quads + 15) / 16;
  const int64_t i = blockIdx.x / across * 16 + threadIdx.x / 16, j = blockIdx.x % across * 16 + threadIdx.x % 16;
  if (i >= row_quads || j >= column_quads) return;
  x += i, y += j;
  float totals[4][4] = {};
  for (int chain = 0; chain < kChains; ++chain) {
    float sums[4][4] = {};
#pragma unroll 4
    for (int step = 0; step < dim / kChains; ++step, x += row_quads, y += column_quads) {
      const float4 p = *x, q = *y;
      const float a[] = {p.x, p.y, p.z, p.w}, b[] = {q.x, q.y, q.z, q.w};
#pragma unroll
      for (int e = 0; e < 16; ++e) sums[e / 4][e % 4] = fmaf(a[e / 4], b[e % 4], sums[e / 4][e % 4]);
    }
#pragma unroll
    for (int e = 0; e < 16; ++e) totals[e / 4][e % 4] += sums[e / 4][e % 4];
  }
#pragma unroll
  for (int r = 0; r < 4; ++r)
    out[(4 * i + r) * column_quads + j] = {totals[r][0], totals[r][1], totals[r][2], totals[r][3]};
}

__global__ void __launch_bounds__(kThreads)
    rescore(const float* x, const float* y, int dim, const int32_t* chosen, int64_t pairs, int width, float* out) {
  const int64_t wanted = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kChains;
  const int64_t pair = wanted < pairs ? wanted : pairs - 1;  // the spare lanes must still shuffle
  const float cosine = half_warp_cosine(x + pair / width * dim, y + int64_t{chosen[pair]} * dim, dim);
  if (wanted < pairs && threadIdx.x % kChains == 0) out[pair] = cosine;
}

__global__ void __launch_bounds__(kThreads) propose_each(Margin margin, const Key* best, int64_t count, int k,
                                                         const float* means, const float* other_means, Key* out) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) out[i] = propose(margin, best + i * k, k, means[i], other_means);
}

}  // namespace

void select_both_ways(Stream stream, Tile tile, Side x, Side y, int64_t dim, int k) {
  launch(stream, select_lines<false>, divide_up(x.count, kLines), kLines * 32, tile, x, y, int(dim), k);
  launch(stream, select_lines<true>, divide_up(y.count, kLines), kLines * 32, tile, y, x, int(dim), k);
}

void float_tile(Stream stream, const float* x, int64_t rows, const float* y, int64_t columns, int64_t dim, float* out) {
  launch(stream, float_products, divide_up(rows, 64) * divide_up(columns, 64), kThreads,
         reinterpret_cast<const float4*>(x), rows / 4, reinterpret_cast<const float4*>(y), columns / 4, int(dim),
         reinterpret_cast<float4*>(out));
}

void cosines(Stream stream, const float* x, const float* y, int64_t dim, const int32_t* chosen, int64_t count,
             int width, float* out) {
  const int64_t pairs = count * width;
  launch(stream, rescore, divide_up(pairs * kChains, kThreads), kThreads, x, y, int(dim), chosen, pairs, width, out);
}

void proposals(Stream stream, Margin margin, const Key* best, int64_t count, int k, const float* means,
               const float* other_means, Key* out) {
  launch(stream, propose_each, divide_up(count, kThreads), kThreads, margin, best, count, k, means, other_means, out);
}

}  // namespace mnmt::cuda
