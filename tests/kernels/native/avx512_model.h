// The AVX-512 intrinsics that isa/ uses, in portable code, after the pseudocode in Intel's guide.
// It is included inside a path's namespace, where its names hide the compiler's.

// Some compilers make these two macros.
#undef _mm512_maskz_cvtps_ph
#undef _MM_FROUND_TO_NEAREST_INT
#define asm(...)  // only ever a hint about registers

namespace generic {
constexpr Index kLanes = 16;
#include "isa/portable.h"
}  // namespace generic

template <class T, int kBytes>
using Lanes [[gnu::vector_size(kBytes)]] = T;
using __m512 = generic::Vec;
using __m128i = Lanes<long long, 16>;
using __m256i = Lanes<long long, 32>;
using __m512i = Lanes<long long, 64>;
using __m512bh = generic::Bits;
using __mmask16 = std::uint16_t;
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

// Only a full mask is modelled.
template <class V>
V masked(__mmask16 mask, V lanes) {
  if (mask != 0xffff) std::abort();
  return lanes;
}

template <class V>
V load_unaligned(const void* from) {
  V lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

inline __m128i _mm_loadu_si128(const void* from) { return load_unaligned<__m128i>(from); }
inline __m512i _mm512_loadu_si512(const void* from) { return load_unaligned<__m512i>(from); }
inline __m512 _mm512_set1_ps(float x) { return generic::splat(x); }
inline __m512i _mm512_set1_epi32(std::int32_t x) { return __m512i(generic::Ints{} + x); }

// A product of floats is exact in double.
[[gnu::noinline]] inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = static_cast<float>(double{a[i]} * b[i] + c[i]);
  return c;
}

inline __m512 _mm512_maskz_max_ps(__mmask16 mask, __m512 a, __m512 b) {
  return masked(mask, generic::max(a, b));
}

inline __m512i _mm512_maskz_cvtepu16_epi32(__mmask16 mask, __m256i x) {
  return masked(mask, __m512i(generic::extend(generic::Shorts(x))));
}

inline __m512i _mm512_maskz_cvtepi8_epi32(__mmask16 mask, __m128i x) {
  return masked(mask, __m512i(__builtin_convertvector(Lanes<std::int8_t, 16>(x), generic::Ints)));
}

inline __m512 _mm512_maskz_cvtph_ps(__mmask16 mask, __m256i x) {
  return masked(mask, generic::from_half(generic::Shorts(x)));
}

inline __m256i _mm512_maskz_cvtps_ph(__mmask16 mask, __m512 x, int rounding) {
  if (rounding != _MM_FROUND_TO_NEAREST_INT) std::abort();
  return masked(mask, __m256i(generic::to_half(x)));
}

inline __m512i _mm512_maskz_broadcast_i32x4(__mmask16 mask, __m128i x) {
  return masked(mask, __m512i{x[0], x[1], x[0], x[1], x[0], x[1], x[0], x[1]});
}

// Each byte looks only in its own 16, and its top bit asks for a zero.
[[gnu::noinline]] inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
  using Bytes = Lanes<std::int8_t, 64>;
  const Bytes entries = Bytes(table);
  Bytes bytes = Bytes(indices);
  for (int i = 0; i < 64; ++i) bytes[i] = bytes[i] < 0 ? 0 : entries[i / 16 * 16 + bytes[i] % 16];
  return __m512i(bytes);
}

[[gnu::noinline]] inline __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
  return __m512i(generic::dot_pairs(generic::Ints(sum), generic::Pairs(a), generic::Pairs(b)));
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  return _mm512_dpwssd_epi32(__m512i{}, a, b);
}

// It saturates.
[[gnu::noinline]] inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  const auto low = [](__m512i x) { return generic::Bits(x) & 0x00ff00ff; };
  const generic::Pairs first = generic::multiply_bytes(low(a), generic::Bits(b));
  const generic::Pairs second =
      generic::multiply_bytes(generic::Bits(a) ^ low(a), generic::Bits(b));
  generic::Pairs sums;
  for (int i = 0; i < 32; ++i) sums[i] = std::clamp(first[i] + second[i], INT16_MIN, INT16_MAX);
  return __m512i(sums);
}

[[gnu::noinline]] inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  generic::Ints total = generic::Ints(sum);
  for (int shift = 0; shift < 32; shift += 8) {
    const generic::Ints unsigned_bytes = generic::Ints(generic::Bits(a) >> shift & 0xff);
    total += unsigned_bytes * (generic::Ints(generic::Bits(b) << (24 - shift)) >> 24);
  }
  return __m512i(total);
}

// The bfloat16 instructions read subnormal numbers as zeros.
inline generic::Bits flushed(generic::Bits x) { return (x & 0x7f800000) == 0 ? x & 0x80000000 : x; }

inline __m256i _mm512_cvtneps_pbh(__m512 x) {
  const generic::Bits bits = flushed(generic::Bits(x));
  const generic::Bits rounded = x == x ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000;
  return __m256i(__builtin_convertvector(rounded >> 16, generic::Shorts));
}

// Adds the product of the upper halves, and then that of the lower.
inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  sum = _mm512_fmadd_ps(__m512(flushed(a & 0xffff0000)), __m512(flushed(b & 0xffff0000)), sum);
  return _mm512_fmadd_ps(__m512(flushed(a << 16)), __m512(flushed(b << 16)), sum);
}
