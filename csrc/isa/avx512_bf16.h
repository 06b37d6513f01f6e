// bfloat16 products on vdpbf16ps, which multiplies a pair of depths in each lane.

template <>
SASH_INLINE Shorts narrow<BFloat16>(Vec x) {
  return Shorts(_mm512_cvtneps_pbh(x));
}

template <>
struct Dot<BFloat16> {
  using Operand = BFloat16;
  static constexpr int kParts = 1;
  SASH_INLINE static Vec left(const BFloat16* a) {
    std::int32_t pair;
    std::memcpy(&pair, a, sizeof pair);
    return Vec(_mm512_set1_epi32(pair));
  }
  SASH_INLINE static Vec right(const BFloat16* b, int) { return Vec(_mm512_loadu_si512(b)); }
  SASH_INLINE static Vec add(Vec sum, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};
