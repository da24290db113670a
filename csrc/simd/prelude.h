// Everything that a vector source needs from outside.
//
// A vector loop is written once, in a header that has no include guard and no namespace. It is compiled once for each
// instruction set, by a source such as float_avx2.cpp, which does this:
//
//   1. It includes this file. That comes first, so that no shared inline function is compiled with instructions that
//      some CPUs lack.
//   2. It switches its instructions on with MNMT_BEGIN_TARGET, and opens a namespace of its own, such as mnmt::avx2.
//   3. It sets kLanes, the number of floats in a vector, and includes vectors.h.
//   4. It defines the few operations that need its own intrinsics.
//   5. It includes the loops.
//
// At run time, MNMT_FOR_ISA in isa.h chooses among the namespaces.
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
#include <cfloat>
#include <cstring>
#include <type_traits>
#include <utility>

#include "add_norm/add_norm.h"
#include "attention/attention.h"
#include "best/best.h"
#include "loss/block.h"
#include "matmul/matmul.h"

#define MNMT_PRAGMA(text) _Pragma(#text)
// Before a loop of a few fixed rounds, so that the arrays which it indexes can stay in registers.
#define MNMT_UNROLL MNMT_PRAGMA(GCC unroll 16)

// The functions between MNMT_BEGIN_TARGET and MNMT_END_TARGET may use the named instructions.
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

// The argument of MNMT_BEGIN_TARGET for an AVX-512 source. avx512_emulated.h needs only AVX2.
#ifdef MNMT_EMULATE_AVX512
#define MNMT_AVX512(features) "avx2,fma,f16c"
#else
#define MNMT_AVX512(features) features ",avx2,fma,f16c"
#endif
