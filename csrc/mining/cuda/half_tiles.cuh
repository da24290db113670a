// The search through float16 tiles. cuBLAS writes a tile, and `list_candidates` reads it once for both sides.
// Everything else works on the few pairs that it lists. select.h says why rounded tiles lose nothing.
#pragma once

#include "mining/cuda/warp.cuh"

namespace mnmt::cuda {
namespace {

// A thread reads a patch of kPatch × kPatch products. A warp's patches lie side by side, and a block's warps lie below
// one another.
constexpr int kPatch = 8;
constexpr int kBlockColumns = kWarp * kPatch;
constexpr int kBlockRows = kThreads / kWarp * kPatch;
static_assert(kBlockColumns == kThreads, "each thread stages one column");

// What a tile's kernels need of a row or a column.
struct Line {
  Bound<float> bound;
  float floor;
};

// A block's lines, in shared memory. Place i of patch p is at [i][p], so that a warp's reads touch every bank.
struct StagedLines {
  Line rows[kPatch][kBlockRows / kPatch];
  Line columns[kPatch][kBlockColumns / kPatch];

  // Of the calling thread's patch.
  __device__ const Line& row(int r) const { return rows[r][threadIdx.x / kWarp]; }
  __device__ const Line& column(int c) const { return columns[c][threadIdx.x % kWarp]; }
};

struct alignas(16) PatchRow {
  uint32_t pairs[kPatch / 2];  // of float16 products
};

struct Patch {
  int row;  // of its corner, within the tile
  int column;
  PatchRow rows[kPatch];

  __device__ float product(int r, int c) const {
    return __half2float(__ushort_as_half(uint16_t(rows[r].pairs[c / 2] >> (c % 2 * 16))));
  }
};

__device__ float upper_bound(float product, const Bound<float>& a, const Bound<float>& b) {
  to_upper_bound(product, a, b);
  return product;
}

// The upper bound lies one error bound and two slacks above the rounded cosine, and this as far below it. A fifth slack
// covers the rounding here.
__device__ float lower_bound(float product, const Bound<float>& a, const Bound<float>& b, int dim) {
  return upper_bound(product, a, b) - (2 * error_bound(a, b) + 5 * rounding_slack(dim));
}

// Line `place` of the `count` from `first`. Past those or the block's end its bounds are NaN, which reaches no floor.
__device__ Line read_line(const RoundedSide& own, int64_t first, int count, int place) {
  const int64_t index = first + place;
  if (place >= count || index >= own.side.count) return {{NAN, NAN, NAN, NAN}, INFINITY};
  return {own.bounds[index], score_of(own.floors[index])};
}

// The whole block reads its patches, which are zero outside the tile, and stages their lines.
__device__ Patch read_patch(const HalfSearch& search, const HalfTile& tile, StagedLines& staged) {
  const int thread = threadIdx.x;
  const int blocks_across = (tile.columns + kBlockColumns - 1) / kBlockColumns;
  const int block_row = blockIdx.x / blocks_across * kBlockRows;
  const int block_column = blockIdx.x % blocks_across * kBlockColumns;

  Patch patch{};
  patch.row = block_row + thread / kWarp * kPatch;
  patch.column = block_column + thread % kWarp * kPatch;
  if (patch.row < tile.rows && patch.column < tile.columns) {
    const uint16_t* const corner = tile.products + int64_t{patch.row} * tile.columns + patch.column;
#pragma unroll
    for (int r = 0; r < kPatch; ++r) patch.rows[r] = *reinterpret_cast<const PatchRow*>(corner + r * tile.columns);
  }

  const int place = thread % kPatch;
  const int which_patch = thread / kPatch;
  staged.columns[place][which_patch] = read_line(search.y, tile.first_column, tile.columns, block_column + thread);
  if (thread < kBlockRows) {
    staged.rows[place][which_patch] = read_line(search.x, tile.first_row, tile.rows, block_row + thread);
  }
  __syncthreads();
  return patch;
}

__device__ Key raise_atomically(Key* place, Key key) {
  return atomicMax(reinterpret_cast<long long*>(place), static_cast<long long>(key));
}

// `offer`, for many threads at once. Each place keeps the greatest key that reaches it and passes the others down, so
// the places are in order at every moment. Returns the k-th key if this offer raised it, and otherwise kNoKey.
__device__ Key offer_atomically(Key* best, int k, Key key) {
  for (int i = 0; i < k && key != kNoKey; ++i) {
    const Key old = raise_atomically(best + i, key);
    if (old == key) break;
    if (old > key) continue;
    if (i == k - 1) return key;
    key = old;
  }
  return kNoKey;
}

// The patches along a line take turns to raise its k lowers. So those always belong to different pairs.
__global__ void __launch_bounds__(kThreads, 2) raise_lowers(HalfSearch search, HalfTile tile) {
  __shared__ StagedLines staged;
  const Patch patch = read_patch(search, tile, staged);
  const int64_t row = tile.first_row + patch.row;
  const int64_t column = tile.first_column + patch.column;
  const int k = search.k;
  const int row_turn = int(column / kPatch) % k;
  const int column_turn = int(row / kPatch) % k;

  // fmaxf passes over NaN, so a line with no real pair stays at -inf.
  float of_rows[kPatch];
#pragma unroll
  for (int r = 0; r < kPatch; ++r) of_rows[r] = -INFINITY;
#pragma unroll
  for (int c = 0; c < kPatch; ++c) {
    float of_column = -INFINITY;
#pragma unroll
    for (int r = 0; r < kPatch; ++r) {
      const float lower = lower_bound(patch.product(r, c), staged.row(r).bound, staged.column(c).bound, search.dim);
      of_rows[r] = fmaxf(of_rows[r], lower);
      of_column = fmaxf(of_column, lower);
    }
    if (of_column > -INFINITY) {
      raise_atomically(search.y.lowers + (column + c) * k + column_turn, make_key(of_column, 0));
    }
  }
#pragma unroll
  for (int r = 0; r < kPatch; ++r) {
    if (of_rows[r] > -INFINITY) raise_atomically(search.x.lowers + (row + r) * k + row_turn, make_key(of_rows[r], 0));
  }
}

// Bit r · kPatch + c tells whether that product's upper bound reaches either floor.
__device__ uint64_t find_hits(const Patch& patch, const StagedLines& staged) {
  uint64_t hits = 0;
#pragma unroll
  for (int c = 0; c < kPatch; ++c) {
    const Line column = staged.column(c);
#pragma unroll
    for (int r = 0; r < kPatch; ++r) {
      const Line row = staged.row(r);
      const float upper = upper_bound(patch.product(r, c), row.bound, column.bound);
      if (upper >= fminf(row.floor, column.floor)) hits |= uint64_t{1} << (r * kPatch + c);
    }
  }
  return hits;
}

// A block takes its places in the shortlist all at once, since every block adds to the same count.
__global__ void __launch_bounds__(kThreads, 2) list_candidates(HalfSearch search, HalfTile tile) {
  __shared__ StagedLines staged;
  __shared__ unsigned block_hits;
  __shared__ int64_t block_start;
  if (threadIdx.x == 0) block_hits = 0;
  const Patch patch = read_patch(search, tile, staged);  // ends with a barrier

  uint64_t hits = find_hits(patch, staged);
  const unsigned hits_before = hits == 0 ? 0 : atomicAdd(&block_hits, unsigned(__popcll(hits)));
  __syncthreads();
  if (block_hits == 0) return;
  if (threadIdx.x == 0) block_start = atomicAdd(search.found, static_cast<unsigned long long>(block_hits));
  __syncthreads();

  for (int64_t place = block_start + hits_before; hits != 0 && place < search.room; ++place) {
    const int bit = __ffsll(hits) - 1;
    hits &= hits - 1;
    const int row = patch.row + bit / kPatch;
    const int column = patch.column + bit % kPatch;
    // Read again, because an index into the patch would move it out of the registers.
    const float product = __half2float(__ushort_as_half(tile.products[int64_t{row} * tile.columns + column]));
    search.shortlist[place] = {int32_t(tile.first_row + row), int32_t(tile.first_column + column), product};
  }
}

// Other threads raise the floor while this one reads it. An old value only costs an offer that changes nothing.
__device__ void offer_lower(const RoundedSide& own, int64_t line, int k, Key lower) {
  if (lower <= own.floors[line]) return;
  const Key kth = offer_atomically(own.lowers + line * k, k, lower);
  if (kth != kNoKey) raise_atomically(own.floors + line, kth);
}

// A thread for each candidate.
__global__ void __launch_bounds__(kThreads) offer_lowers(HalfSearch search, int64_t begin, int64_t end) {
  const int64_t number = begin + thread_number();
  if (number >= end) return;
  const Candidate pair = search.shortlist[number];
  const float lower = lower_bound(pair.product, search.x.bounds[pair.row], search.y.bounds[pair.column], search.dim);
  offer_lower(search.x, pair.row, search.k, make_key(lower, pair.column));
  offer_lower(search.y, pair.column, search.k, make_key(lower, pair.row));
}

// `index` counts in the other side's corpus.
__device__ void offer_cosine(const RoundedSide& own, int64_t line, int k, float cosine, int64_t index) {
  if (cosine >= score_of(own.floors[line])) offer_atomically(own.side.best + line * k, k, make_key(cosine, index));
}

// Half a warp for each candidate. The floors have overtaken most of them by now.
__global__ void __launch_bounds__(kThreads) offer_cosines(HalfSearch search, int64_t count) {
  const RoundedSide& x = search.x;
  const RoundedSide& y = search.y;
  const int64_t number = thread_number() / kChains;
  const Candidate pair = search.shortlist[number < count ? number : count - 1];  // the spare lanes must still shuffle
  const float upper = upper_bound(pair.product, x.bounds[pair.row], y.bounds[pair.column]);
  const bool wanted = number < count && upper >= fminf(score_of(x.floors[pair.row]), score_of(y.floors[pair.column]));
  if (__ballot_sync(kAllLanes, wanted) == 0) return;

  const float* const x_row = x.side.rows + int64_t{pair.row} * search.dim;
  const float* const y_row = y.side.rows + int64_t{pair.column} * search.dim;
  const float cosine = half_warp_cosine(x_row, y_row, wanted ? search.dim : 0);
  if (!wanted || threadIdx.x % kChains != 0) return;
  offer_cosine(x, pair.row, search.k, cosine, y.side.first + pair.column);
  offer_cosine(y, pair.column, search.k, cosine, x.side.first + pair.row);
}

int64_t count_blocks(const HalfTile& tile) {
  return sizes::divide_up(tile.rows, kBlockRows) * sizes::divide_up(tile.columns, kBlockColumns);
}

}  // namespace

void sample_lowers(Stream stream, const HalfSearch& search, const HalfTile& tile) {
  launch(stream, raise_lowers, count_blocks(tile), kThreads, search, tile);
}

void shortlist_tile(Stream stream, const HalfSearch& search, const HalfTile& tile) {
  launch(stream, list_candidates, count_blocks(tile), kThreads, search, tile);
}

void raise_floors(Stream stream, const HalfSearch& search, int64_t begin, int64_t end) {
  launch(stream, offer_lowers, sizes::divide_up(end - begin, kThreads), kThreads, search, begin, end);
}

void rescore(Stream stream, const HalfSearch& search, int64_t count) {
  launch(stream, offer_cosines, sizes::divide_up(count * kChains, kThreads), kThreads, search, count);
}

}  // namespace mnmt::cuda
