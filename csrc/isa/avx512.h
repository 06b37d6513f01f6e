constexpr Index kLanes = 16;
constexpr int kAccumulators = 24;  // of 32 registers
using Vec [[gnu::vector_size(64)]] = float;
using Bits [[gnu::vector_size(64)]] = std::uint32_t;
using Shorts [[gnu::vector_size(32)]] = std::uint16_t;

// The masked forms compile to the plain instructions, whose own intrinsics make GCC 12 warn.
constexpr __mmask16 kAll = 0xffff;

SASH_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
SASH_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
SASH_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(kAll, a, b); }
SASH_INLINE Bits extend(Shorts x) { return Bits(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(x))); }
SASH_INLINE Vec from_half(Shorts x) { return _mm512_maskz_cvtph_ps(kAll, __m256i(x)); }
SASH_INLINE Shorts to_half(Vec x) {
  return Shorts(_mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
}
