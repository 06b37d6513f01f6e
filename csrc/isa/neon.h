// NEON with the dot-product extension. Every result has the bits of portable.h's on aarch64.

constexpr Index kLanes = 4;
constexpr int kAccumulators = 24;  // of 32 registers
using Vec [[gnu::vector_size(16)]] = float;
using Bits [[gnu::vector_size(16)]] = std::uint32_t;
using Ints [[gnu::vector_size(16)]] = std::int32_t;
using Shorts [[gnu::vector_size(8)]] = std::uint16_t;

SASH_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
SASH_INLINE Vec splat(float x) { return x - Vec{}; }
// Not fmax, which gives a NaN if either is one.
SASH_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
SASH_INLINE Bits extend(Shorts x) { return vmovl_u16(x); }
SASH_INLINE Vec from_half(Shorts x) { return vcvt_f32_f16(float16x4_t(x)); }
SASH_INLINE Shorts to_half(Vec x) { return Shorts(vcvt_f16_f32(x)); }

SASH_INLINE Ints extend_bytes(const std::int8_t* from) {
  std::uint32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  // Each byte goes to the top of its lane, and the shift brings its sign down.
  constexpr Bits kToTop = {0x00ffffff, 0x01ffffff, 0x02ffffff, 0x03ffffff};
  return Ints(vqtbl1q_u8(uint8x16_t(bytes + Bits{}), uint8x16_t(kToTop))) >> 24;
}
SASH_INLINE Bits look_up(const std::uint8_t (&table)[16], Bits bytes) {
  return Bits(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
}
SASH_INLINE Ints dot_signed_quads(Ints sum, Bits a, Bits b) {
  return vdotq_s32(sum, int8x16_t(a), int8x16_t(b));
}
SASH_INLINE Ints dot_unsigned_quads(Ints sum, Bits a, Bits b) {
  return Ints(vdotq_u32(Bits(sum), uint8x16_t(a), uint8x16_t(b)));
}
