// The compiler's generic vectors. The file that includes this one defines kLanes.

using Vec [[gnu::vector_size(4 * kLanes)]] = float;
using Bits [[gnu::vector_size(4 * kLanes)]] = std::uint32_t;
using Ints [[gnu::vector_size(4 * kLanes)]] = std::int32_t;
using Pairs [[gnu::vector_size(4 * kLanes)]] = std::int16_t;
using Shorts [[gnu::vector_size(2 * kLanes)]] = std::uint16_t;

#ifdef __aarch64__
constexpr int kAccumulators = 24;  // of 32 registers
SASH_INLINE Vec fma(Vec a, Vec b, Vec c) {
  for (Index i = 0; i < kLanes / 4; ++i) {
    const auto part = [&](Vec& x) -> float32x4_t& { return reinterpret_cast<float32x4_t*>(&x)[i]; };
    part(c) = vfmaq_f32(part(c), part(a), part(b));
  }
  return c;
}
#else
constexpr int kAccumulators = 8;  // of 16 registers
SASH_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
#endif

SASH_INLINE Vec splat(float x) { return x - Vec{}; }
// Gives b if either is NaN, on every path.
SASH_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
SASH_INLINE Bits extend(Shorts x) { return __builtin_convertvector(x, Bits); }

SASH_INLINE Ints extend_bytes(const std::int8_t* from) {
  Ints lanes;
  for (Index i = 0; i < kLanes; ++i) lanes[i] = from[i];
  return lanes;
}

// Replaces each byte b, which must be below 16, by table[b].
SASH_INLINE Bits look_up(const std::uint8_t (&table)[16], Bits bytes) {
  using Bytes [[gnu::vector_size(4 * kLanes)]] = std::int8_t;
  Bytes entries{};
  std::memcpy(&entries, table, sizeof table);
#ifdef __clang__
  return Bits(__builtin_shufflevector(entries, Bytes(bytes)));
#else
  return Bits(__builtin_shuffle(entries, Bytes(bytes)));
#endif
}

// Like vpmaddwd: adds the two 16-bit products of each 32-bit lane to `sum`.
SASH_INLINE Ints dot_pairs(Ints sum, Pairs a, Pairs b) {
  return sum + (Ints(a) << 16 >> 16) * (Ints(b) << 16 >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

// Like vpmaddubsw: adds the two products of a's unsigned and b's signed bytes in each 16-bit lane.
SASH_INLINE Pairs multiply_bytes(Bits a, Bits b) {
  return Pairs(a & 0x00ff00ff) * (Pairs(b << 8 & 0xff00ff00) >> 8) +
         Pairs(a >> 8 & 0x00ff00ff) * (Pairs(b) >> 8);
}

// Elsewhere, this keeps GCC from regrouping a chain of additions and running out of registers.
SASH_INLINE Ints in_register(Ints sum) { return sum; }

SASH_INLINE Vec from_half(Shorts half) {
  const Bits bits = extend(half), magnitude = (bits & 0x7fff) << 13;
  const Bits normal = magnitude + (112 << 23);
  const Bits subnormal = Bits(Vec(normal + (1 << 23)) - 0x1p-14f);
  const Bits finite = magnitude < (1 << 23) ? subnormal : normal;
  return Vec((magnitude >= (31 << 23) ? magnitude | (255 << 23) : finite) | (bits >> 15 << 31));
}

SASH_INLINE Shorts to_half(Vec x) {
  const Bits magnitude = Bits(x) & 0x7fffffff;
  const Bits normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // After adding 0.5 the float32 ulp is 2^-24, the spacing of float16 subnormals.
  const Bits subnormal = Bits(Vec(magnitude) + 0.5f) - (126 << 23);
  Bits half = magnitude < (113 << 23) ? subnormal : normal;
  half = magnitude >= (143 << 23) ? 0x7c00 : half;
  half = magnitude > (255 << 23) ? 0x7e00 : half;
  return __builtin_convertvector(half | (Bits(x) >> 31 << 15), Shorts);
}
