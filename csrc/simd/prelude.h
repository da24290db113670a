// Everything that a vector source needs from outside. It is included before the instruction set is switched
// on, so that no shared inline function is compiled with instructions that some CPUs lack.
#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "loss_block.h"

#define MNMT_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define MNMT_BEGIN_TARGET(isa) MNMT_PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define MNMT_END_TARGET MNMT_PRAGMA(clang attribute pop)
#else
// On x86, GCC by default emits one exponential after another, and each is a long chain. Scheduling interleaves them.
#define MNMT_BEGIN_TARGET(isa)  \
  MNMT_PRAGMA(GCC push_options) \
  MNMT_PRAGMA(GCC target(isa)) MNMT_PRAGMA(GCC optimize("schedule-insns", "sched-pressure"))
#define MNMT_END_TARGET MNMT_PRAGMA(GCC pop_options)
#endif
