constexpr Index kLanes = 16;
constexpr int kAccumulators = 24;  // of 32 registers
using Vec [[gnu::vector_size(64)]] = float;
using Bits [[gnu::vector_size(64)]] = std::uint32_t;
using Ints [[gnu::vector_size(64)]] = std::int32_t;
using Pairs [[gnu::vector_size(64)]] = std::int16_t;
using Shorts [[gnu::vector_size(32)]] = std::uint16_t;

// The unmasked intrinsics make GCC 12 warn. With a full mask, these give the same instructions.
constexpr __mmask16 kAll = 0xffff;

SASH_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
SASH_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
SASH_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(kAll, a, b); }
SASH_INLINE Bits extend(Shorts x) { return Bits(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(x))); }
SASH_INLINE Vec from_half(Shorts x) { return _mm512_maskz_cvtph_ps(kAll, __m256i(x)); }
SASH_INLINE Shorts to_half(Vec x) {
  return Shorts(_mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
}

SASH_INLINE Ints extend_bytes(const std::int8_t* from) {
  return Ints(
      _mm512_maskz_cvtepi8_epi32(kAll, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
SASH_INLINE Bits look_up(const std::uint8_t (&table)[16], Bits bytes) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Bits(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAll, entries), __m512i(bytes)));
}
SASH_INLINE Ints in_register(Ints sum) {
  asm("" : "+v"(sum));
  return sum;
}
SASH_INLINE Pairs multiply_bytes(Bits a, Bits b) {
  return Pairs(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
#ifdef SASH_VNNI
SASH_INLINE Ints dot_pairs(Ints sum, Pairs a, Pairs b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
SASH_INLINE Ints dot_quads(Ints sum, Bits a, Bits b) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
#else
SASH_INLINE Ints dot_pairs(Ints sum, Pairs a, Pairs b) {
  return in_register(sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))));
}
#endif
