// Builds the CUDA module for a CPU. Each thread of a block is a fibre, which runs until it must wait for others.
// That checks indices, barriers, shuffles and atomics. It cannot show what depends on a card's memory or timing.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "mining/cuda/mining.h"

#define MNMT_EMULATE_CUDA
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

namespace mnmt::cuda {
namespace {

struct alignas(16) float4 {
  float x, y, z, w;
};

struct {
  unsigned x;
} threadIdx, blockIdx;

constexpr int kMostThreads = 1024;
constexpr int kStack = 32 << 10;

struct Barrier {
  int waiting, round;
};

struct Fibre {
  jmp_buf place;
  bool running;
  alignas(64) char stack[kStack];
};

Fibre fibres[kMostThreads];
jmp_buf scheduler;
Barrier block_barrier, warp_barriers[kMostThreads / 32];
int block_size;
long events;
std::function<void()> body;

void pause_fibre() {
  if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void wait_for(Barrier& barrier, int threads) {
  const int round = barrier.round;
  ++events;
  if (++barrier.waiting == threads) barrier = {0, round + 1};
  while (barrier.round == round) pause_fibre();
}

void fibre_main() {
  for (;;) {
    pause_fibre();
    body();
    fibres[threadIdx.x].running = false;
    ++events;
  }
}

__attribute__((noinline)) void start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibres[thread].stack, 0, kStack};
  makecontext(&context, fibre_main, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibres[thread].place, 1);
}

// Every lane's value. Two buffers take turns, so that a lane which runs ahead overwrites nothing that is unread.
template <class T>
const T* exchange(unsigned mask, T value) {
  static T values[kMostThreads / 32][2][32];
  if (mask != 0xffffffff) std::abort();
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  T* const all = values[threadIdx.x / 32][barrier.round % 2];
  all[threadIdx.x % 32] = value;
  wait_for(barrier, 32);
  return all;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return exchange(mask, value)[threadIdx.x % 32 / width * width + lane % width];
}

unsigned __ballot_sync(unsigned mask, bool vote) {
  const bool* const votes = exchange(mask, vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned{votes[lane]} << lane;
  return bits;
}

void __syncthreads() { wait_for(block_barrier, block_size); }
int __ffs(unsigned bits) { return __builtin_ffs(bits); }
int __ffsll(long long bits) { return __builtin_ffsll(bits); }
int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }

// The warp's other lanes run before each atomic operation, so that their sequences of them interleave.
void let_others_run() {
  ++events;
  pause_fibre();
}

template <class T>
T atomicAdd(T* place, T value) {
  let_others_run();
  return std::exchange(*place, *place + value);
}

long long atomicMax(long long* place, long long value) {
  let_others_run();
  const long long greater = std::max(*place, value);
  return std::exchange(*place, greater);
}

struct __half {
  uint16_t bits;
};

__half __ushort_as_half(uint16_t bits) { return {bits}; }

float __half2float(__half half) {
  const int exponent = half.bits >> 10 & 31;
  const int fraction = half.bits & 1023;
  if (exponent == 31) std::abort();  // no tile may overflow
  const float size = exponent == 0 ? fraction * 0x1p-24f : (1024 + fraction) * 0x1p-25f * (1 << exponent);
  return half.bits >> 15 ? -size : size;
}

// Each warp runs as far as it can before the next starts, in an order that alternates: a missing barrier shows.
void run_block() {
  block_barrier = {};
  for (Barrier& barrier : warp_barriers) barrier = {};
  for (int thread = 0; thread < block_size; ++thread) fibres[thread].running = true;
  for (long before = -1; before != events;) {
    before = events;
    for (int first = 0; first < block_size; first += 32) {
      for (long seen = -1; seen != events;) {
        seen = events;
        for (int i = first; i < first + 32; ++i)
          if (const int thread = blockIdx.x % 2 ? block_size - 1 - i : i; fibres[thread].running) resume(thread);
      }
    }
  }
  for (int thread = 0; thread < block_size; ++thread)
    if (fibres[thread].running) throw std::logic_error("a thread waits for one that never arrives");
}

template <class... Parameters, class... Arguments>
void launch(Stream, void (*kernel)(Parameters...), int64_t blocks, int threads, Arguments... arguments) {
  for (int thread = 0; thread < threads; ++thread) start(thread);
  body = [=] { kernel(arguments...); };
  block_size = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block();
}

}  // namespace
}  // namespace mnmt::cuda

#include "mining/cuda/bindings.cpp"
#include "mining/cuda/mining.cu"
