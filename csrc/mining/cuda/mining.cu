// The kernels behind mining.h, as one unit for nvcc. Those of the search are in the two files that it includes.
#include "mining/cuda/float_tiles.cuh"
#include "mining/cuda/half_tiles.cuh"

namespace mnmt::cuda {
namespace {

// Half a warp for each of the `pairs` entries of `chosen` and `out`.
__global__ void __launch_bounds__(kThreads)
    chosen_cosines(const float* x, const float* y, int dim, const int32_t* chosen, int64_t pairs, int width,
                   float* out) {
  const int64_t wanted = thread_number() / kChains;
  const bool real = wanted < pairs;
  const int64_t pair = real ? wanted : pairs - 1;  // the spare lanes must still shuffle
  const float cosine = half_warp_cosine(x + pair / width * dim, y + int64_t{chosen[pair]} * dim, dim);
  if (real && threadIdx.x % kChains == 0) out[pair] = cosine;
}

// A thread for each row.
__global__ void __launch_bounds__(kThreads) propose_each(Margin margin, const Key* best, int64_t count, int k,
                                                         const float* means, const float* other_means, Key* out) {
  const int64_t i = thread_number();
  if (i < count) out[i] = propose(margin, best + i * k, k, means[i], other_means);
}

}  // namespace

void cosines(Stream stream, const float* x, const float* y, int64_t dim, const int32_t* chosen, int64_t count,
             int width, float* out) {
  const int64_t pairs = count * width;
  const int64_t blocks = sizes::divide_up(pairs * kChains, kThreads);
  launch(stream, chosen_cosines, blocks, kThreads, x, y, int(dim), chosen, pairs, width, out);
}

void proposals(Stream stream, Margin margin, const Key* best, int64_t count, int k, const float* means,
               const float* other_means, Key* out) {
  const int64_t blocks = sizes::divide_up(count, kThreads);
  launch(stream, propose_each, blocks, kThreads, margin, best, count, k, means, other_means, out);
}

}  // namespace mnmt::cuda
