// What all of mining's CUDA kernels share.
#pragma once

#include "mining/cuda/mining.h"
#include "mining/sizes.h"

#ifndef MNMT_EMULATE_CUDA  // the tests run the kernels on a CPU, and bring their own launch and float16
#include <cuda_fp16.h>

#include "mining/cuda/launch.cuh"
#endif

namespace mnmt::cuda {
namespace {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kThreads = 256;  // in a block of any kernel but select_lines

// In the whole grid.
__device__ int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// The true cosine of x and y, each [dim]. Each half of the warp computes one, a lane to a chain. All 32 lanes must
// call.
__device__ float half_warp_cosine(const float* __restrict__ x, const float* __restrict__ y, int dim) {
  float chain = 0;
#pragma unroll 8
  for (int d = threadIdx.x % kChains; d < dim; d += kChains) chain = fmaf(x[d], y[d], chain);
  float total = 0;
#pragma unroll
  for (int c = 0; c < kChains; ++c) total += __shfl_sync(kAllLanes, chain, c, kChains);
  return total;
}

}  // namespace
}  // namespace mnmt::cuda
