// Everything that a vector source needs from outside. It is included before the instruction set is switched
// on, so that no shared inline function is compiled with instructions that some CPUs lack.
#pragma once

#ifndef __clang__  // GCC 12 warns of its own header's deliberately undefined vectors
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "loss/block.h"
#include "mining/tiles.h"
#include "add_norm/add_norm.h"
#include "attention/attention.h"
#include "best/best.h"
#include "matmul/matmul.h"

#define MNMT_PRAGMA(text) _Pragma(#text)
#define MNMT_UNROLL MNMT_PRAGMA(GCC unroll 16)

#ifdef __clang__
#define MNMT_BEGIN_TARGET(isa) MNMT_PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define MNMT_END_TARGET MNMT_PRAGMA(clang attribute pop)
#define MNMT_INTERLEAVE
#else
#define MNMT_BEGIN_TARGET(isa) MNMT_PRAGMA(GCC push_options) MNMT_PRAGMA(GCC target(isa))
#define MNMT_END_TARGET MNMT_PRAGMA(GCC pop_options)
// On x86, GCC by default emits one exponential after another, and each is a long chain. Scheduling interleaves them.
#define MNMT_INTERLEAVE MNMT_PRAGMA(GCC optimize("schedule-insns", "sched-pressure"))
#endif

#ifdef MNMT_EMULATE_AVX512
#define MNMT_AVX512(features) "avx2,fma,f16c"
#else
#define MNMT_AVX512(features) features ",avx2,fma,f16c"
#endif
