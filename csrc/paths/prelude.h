// Everything that a path shares with the rest of the module. A path includes this before it turns
// its instruction set on; with compiler flags instead, the linker could keep the AVX-512 copy of an
// inline function such as std::min and run it on any processor.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <numbers>
#include <numeric>
#include <optional>
#include <span>
#include <tuple>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "Sash builds for x86-64 and aarch64"
#endif

#include "paths.h"
#include "repack.h"
#include "scratch.h"

#define SASH_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define SASH_BEGIN_TARGET(features) \
  SASH_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SASH_END_TARGET SASH_PRAGMA(clang attribute pop)
#else
#define SASH_BEGIN_TARGET(features) SASH_PRAGMA(GCC target(features))
#define SASH_END_TARGET
#endif

#define SASH_INLINE [[gnu::always_inline]] inline
