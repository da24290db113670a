// The search through float32 tiles, for rows that a rounded product cannot tell apart. `float_products` writes a tile
// of true cosines, and `select_lines` reads it once for each side.
#pragma once

#include "mining/cuda/warp.cuh"

namespace mnmt::cuda {
namespace {

struct FloatTile {
  const float* cosines;  // [rows, stride]
  int64_t stride;
};

// A line is a row or a column of the tile. A block of select_lines has a warp for each of kLines lines, and stages
// kChunk values of each line at a time in shared memory.
constexpr int kLines = 16;
constexpr int kChunk = 512;
constexpr int kSelectThreads = kLines * kWarp;
using Staged = float[kLines][kChunk + 2];  // the padding spreads a transposing warp over all banks

// A block of float_products is kBlockQuads × kBlockQuads threads, and each computes kQuad × kQuad cosines.
constexpr int kQuad = 4;
constexpr int kBlockQuads = 16;
static_assert(kBlockQuads * kBlockQuads == kThreads);

// A warp's view of one row's `best` [k]. Only lane 0 touches those keys in memory, and every lane holds the k-th.
class Neighbours {
 public:
  __device__ Neighbours(Key* best, int k) : best_(best), k_(k) { add(kNoKey); }  // which only fetches the k-th

  __device__ bool may_take(float cosine, int64_t index) const { return make_key(cosine, index) > floor_; }

  // Offers lane 0's key. All 32 lanes must call.
  __device__ void add(Key key) {
    if (threadIdx.x % kWarp == 0) {
      offer(best_, k_, key);
      floor_ = best_[k_ - 1];
    }
    floor_ = __shfl_sync(kAllLanes, floor_, 0);
  }

 private:
  Key* const best_;
  const int k_;
  Key floor_ = kNoKey;
};

// The whole block copies values `start` onwards of lines `first_line` onwards. Outside the tile it stages zeros.
// Neighbouring threads read neighbouring addresses: along one row, or across the columns.
template <bool kColumns>
__device__ void stage_chunk(Staged& staged, const FloatTile& tile, int64_t first_line, int64_t lines, int64_t start,
                            int64_t length) {
  const int slot = kColumns ? threadIdx.x % kLines : threadIdx.x / kWarp;
  const int first_place = kColumns ? threadIdx.x / kLines : threadIdx.x % kWarp;
  const int64_t line = first_line + slot;
#pragma unroll
  for (int pass = 0; pass < kChunk / kWarp; ++pass) {
    const int place = pass * kWarp + first_place;
    const int64_t along = start + place;
    const int64_t at = kColumns ? along * tile.stride + line : line * tile.stride + along;
    const bool inside = line < lines && along < length;
    staged[slot][place] = inside ? tile.cosines[at] : 0;
  }
}

// Offers each row of `own` the values in its line. Those are the tile's columns with kColumns, and otherwise its rows.
template <bool kColumns>
__global__ void __launch_bounds__(kSelectThreads, 2) select_lines(FloatTile tile, Side own, Side other, int k) {
  __shared__ Staged staged;
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int64_t first_line = int64_t{blockIdx.x} * kLines;
  const int64_t line = first_line + warp;
  const bool real = line < own.count;  // in all lanes of a warp or none, so no shuffle is short of a lane

  for (int64_t start = 0; start < other.count; start += kChunk) {
    __syncthreads();  // every warp has finished with the last chunk
    stage_chunk<kColumns>(staged, tile, first_line, own.count, start, other.count);
    __syncthreads();
    if (!real) continue;

    Neighbours neighbours(own.best + line * k, k);
    for (int place = 0; place < kChunk && start + place < other.count; place += kWarp) {
      // Each lane holds one candidate: row `first_index + lane` of the other side.
      const int64_t first_index = start + place;
      const int64_t index = first_index + lane;
      bool waiting = index < other.count;
      const float value = staged[warp][place + lane];

      // The lowest lane that may enter is offered. That can raise the floor, so the lanes above it vote again.
      while (true) {
        const unsigned hits = __ballot_sync(kAllLanes, waiting && neighbours.may_take(value, other.first + index));
        if (hits == 0) break;
        const int hit_lane = __ffs(hits) - 1;
        neighbours.add(make_key(__shfl_sync(kAllLanes, value, hit_lane), other.first + first_index + hit_lane));
        waiting = waiting && lane > hit_lane;
      }
    }
  }
}

// A quad is four neighbouring rows or columns. x is [dim, row_quads], y is [dim, column_quads], and `out` is
// [kQuad · row_quads, column_quads].
__global__ void __launch_bounds__(kThreads, 2)
    float_products(const float4* __restrict__ x, int64_t row_quads, const float4* __restrict__ y, int64_t column_quads,
                   int dim, float4* __restrict__ out) {
  const int64_t blocks_across = (column_quads + kBlockQuads - 1) / kBlockQuads;
  const int64_t row_quad = blockIdx.x / blocks_across * kBlockQuads + threadIdx.x / kBlockQuads;
  const int64_t column_quad = blockIdx.x % blocks_across * kBlockQuads + threadIdx.x % kBlockQuads;
  if (row_quad >= row_quads || column_quad >= column_quads) return;
  x += row_quad;
  y += column_quad;

  float totals[kQuad * kQuad] = {};  // by row, and then by column
  for (int chain = 0; chain < kChains; ++chain) {
    float sums[kQuad * kQuad] = {};
#pragma unroll 4
    for (int step = 0; step < dim / kChains; ++step) {
      const float4 x_quad = *x;
      const float4 y_quad = *y;
      const float rows[] = {x_quad.x, x_quad.y, x_quad.z, x_quad.w};
      const float columns[] = {y_quad.x, y_quad.y, y_quad.z, y_quad.w};
#pragma unroll
      for (int e = 0; e < kQuad * kQuad; ++e) sums[e] = fmaf(rows[e / kQuad], columns[e % kQuad], sums[e]);
      x += row_quads;
      y += column_quads;
    }
#pragma unroll
    for (int e = 0; e < kQuad * kQuad; ++e) totals[e] += sums[e];
  }
#pragma unroll
  for (int r = 0; r < kQuad; ++r) {
    const float* const row = totals + r * kQuad;
    out[(kQuad * row_quad + r) * column_quads + column_quad] = {row[0], row[1], row[2], row[3]};
  }
}

}  // namespace

void float_tile(Stream stream, const float* x, int64_t rows, const float* y, int64_t columns, int64_t dim, float* out) {
  const int64_t row_quads = rows / kQuad;
  const int64_t column_quads = columns / kQuad;
  const int64_t blocks = sizes::divide_up(row_quads, kBlockQuads) * sizes::divide_up(column_quads, kBlockQuads);
  launch(stream, float_products, blocks, kThreads, reinterpret_cast<const float4*>(x), row_quads,
         reinterpret_cast<const float4*>(y), column_quads, int(dim), reinterpret_cast<float4*>(out));
}

void select_both_ways(Stream stream, const float* cosines, int64_t stride, Side x, Side y, int k) {
  const FloatTile tile{cosines, stride};
  const int64_t row_blocks = sizes::divide_up(x.count, kLines);
  const int64_t column_blocks = sizes::divide_up(y.count, kLines);
  launch(stream, select_lines<false>, row_blocks, kSelectThreads, tile, /*own=*/x, /*other=*/y, k);
  launch(stream, select_lines<true>, column_blocks, kSelectThreads, tile, /*own=*/y, /*other=*/x, k);
}

}  // namespace mnmt::cuda
