constexpr Index kLanes = 8;
constexpr int kAccumulators = 12;  // of 16 registers
using Vec [[gnu::vector_size(32)]] = float;
using Bits [[gnu::vector_size(32)]] = std::uint32_t;
using Ints [[gnu::vector_size(32)]] = std::int32_t;
using Pairs [[gnu::vector_size(32)]] = std::int16_t;
using Shorts [[gnu::vector_size(16)]] = std::uint16_t;

SASH_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
SASH_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
SASH_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
SASH_INLINE Bits extend(Shorts x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
SASH_INLINE Vec from_half(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
SASH_INLINE Shorts to_half(Vec x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

SASH_INLINE Ints extend_bytes(const std::int8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}
SASH_INLINE Bits look_up(const std::uint8_t (&table)[16], Bits bytes) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(bytes)));
}
SASH_INLINE Ints in_register(Ints sum) {
  asm("" : "+x"(sum));
  return sum;
}
#ifdef SASH_VNNI
SASH_INLINE Ints dot_pairs(Ints sum, Pairs a, Pairs b) {
  return in_register(Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b))));
}
SASH_INLINE Ints dot_quads(Ints sum, Bits a, Bits b) {
  return in_register(Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b))));
}
#else
SASH_INLINE Ints dot_pairs(Ints sum, Pairs a, Pairs b) {
  return in_register(sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))));
}
SASH_INLINE Pairs multiply_bytes(Bits a, Bits b) {
  return Pairs(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
#endif
