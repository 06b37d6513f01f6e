// Loads, stores and elementary functions on the instruction set's Vec. Every element goes through
// the same vector instructions, the tail of a row too, so its bits never depend on where it is.

using Halves [[gnu::vector_size(4 * kLanes)]] = std::uint16_t;  // Pairs that wrap

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kStripRows = std::min(6, kAccumulators / kPanelVectors);  // of a product's tile

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = std::numbers::log2e_v<float>;

template <class T>
SASH_INLINE Shorts narrow(Vec x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return to_half(x);
  } else {
    const Bits bits = Bits(x), nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return __builtin_convertvector(x == x ? nearest_even : 0x7fc0, Shorts);
  }
}

// Whole vectors are loaded and stored through this type. With memcpy, GCC keeps an integer copy of
// every GEMM accumulator, and runs out of registers.
template <class V>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  V value;
};

template <class V>
SASH_INLINE V read_lanes(const void* from, Index count = kLanes) {
  if (count == kLanes) return static_cast<const Unaligned<V>*>(from)->value;
  V lanes{};
  std::memcpy(&lanes, from, count * sizeof lanes[0]);
  return lanes;
}

template <class V>
SASH_INLINE void write_lanes(void* to, V lanes, Index count) {
  if (count == kLanes) {
    static_cast<Unaligned<V>*>(to)->value = lanes;
  } else {
    std::memcpy(to, &lanes, count * sizeof lanes[0]);
  }
}

// Reads `count` elements as floats; the other lanes are zero.
template <class T>
SASH_INLINE Vec load(const T* from, Index count = kLanes) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return Vec(extend(read_lanes<Shorts>(from, count)) << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return from_half(read_lanes<Shorts>(from, count));
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    return __builtin_convertvector(extend_bytes(from), Vec);  // only ever whole vectors
  } else {
    return read_lanes<Vec>(from, count);
  }
}

template <class T>
SASH_INLINE void store(T* to, Vec x, Index count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    write_lanes(to, x, count);
  } else {
    write_lanes(to, narrow<T>(x), count);
  }
}

// As an integer, since the address may lie past the end of the array.
template <class T>
SASH_INLINE std::uintptr_t address_of(const T* from, Index offset) {
  return reinterpret_cast<std::uintptr_t>(from) + offset * sizeof(T);
}

template <class T>
SASH_INLINE void prefetch(const T* from, Index distance) {
  __builtin_prefetch(reinterpret_cast<void*>(address_of(from, distance)));
}

using WholeVector = std::integral_constant<Index, kLanes>;

// Calls body(offset, count) over [0, size); the count is a constant except in the tail.
template <class Body>
SASH_INLINE void for_vectors(Index size, const Body& body) {
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, WholeVector{});
  if (i < size) body(i, (size - i) % kLanes);
}

template <class From, class To>
SASH_INLINE void convert(const From* from, To* to, Index size) {
  for_vectors(size, [&](Index i, auto n) { store(to + i, load(from + i, n), n); });
}

SASH_INLINE Vec lane_numbers() {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// Keeps the lanes below `count` and sets the others to `fill`.
SASH_INLINE Vec first_lanes(Vec x, Index count, float fill) {
  return lane_numbers() < static_cast<float>(count) ? x : splat(fill);
}

template <int kStep, int... kLane>
SASH_INLINE Vec swap_lanes(Vec x, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(x, x, (kLane ^ kStep)...);
}

// Combines lanes in a fixed tree, until the first `kLeft` have the results.
template <int kLeft, int kStep = kLanes / 2, class Combine>
SASH_INLINE Vec fold(Vec x, const Combine& combine) {
  if constexpr (kStep >= kLeft) {
    const Vec swapped = swap_lanes<kStep>(x, std::make_integer_sequence<int, kLanes>{});
    return fold<kLeft, kStep / 2>(combine(x, swapped), combine);
  }
  return x;
}

template <class Combine>
SASH_INLINE float reduce(Vec x, const Combine& combine) {
  return fold<1>(x, combine)[0];
}

SASH_INLINE float sum_lanes(Vec x) {
  return reduce(x, [&](Vec a, Vec b) { return a + b; });
}
SASH_INLINE float max_lanes(Vec x) {
  return reduce(x, [&](Vec a, Vec b) { return max(a, b); });
}

// 2^t as power * (1 + fraction * slope), with the fraction within a half of 0.
struct Exp2Parts {
  Vec power, fraction, slope;
};

// For t up to 127. Below -126.5, and so for a masked score, the power is exactly 0. The slopes are
// minimax fits: to float32 rounding, or to 1e-4 for a result that is then rounded to bfloat16.
template <class Result>
SASH_INLINE Exp2Parts exp2_parts(Vec t) {
  // Adding this rounds to an integer and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  t = max(splat(-127), t);
  const Vec rounded = t + kRounder, f = t - (rounded - kRounder);
  Vec slope;
  if constexpr (std::is_same_v<Result, BFloat16>) {
    slope = fma(fma(splat(0.0550089309f), f, splat(0.242210969f)), f, splat(0.693282928f));
  } else {
    slope = fma(fma(splat(0.000154035127f), f, splat(0.00133907356f)), f, splat(0.00961823749f));
    slope = fma(fma(slope, f, splat(0.0555035743f)), f, splat(0.240226498f));
    slope = fma(slope, f, splat(0.693147188f));
  }
  return {Vec(Bits(rounded) << 23), f, slope};
}

template <class Result = float>
SASH_INLINE Vec exp2(Vec t) {
  const auto [power, fraction, slope] = exp2_parts<Result>(t);
  return power * fma(fraction, slope, splat(1));
}

SASH_INLINE Vec at_most(Vec x, float limit) { return -max(splat(-limit), -x); }

// Uses e^2x - 1, computed without cancellation, because a soft cap multiplies the error near 0.
SASH_INLINE Vec tanh(Vec x) {
  const auto [power, fraction, slope] = exp2_parts<float>(at_most(x * (2 * kLog2E), 64));
  const Vec less_one = fma(power, fraction * slope, power - 1);
  return less_one / (less_one + 2);
}

// Round to the nearest integer, for |x| < 2^22. to_integers returns the low 16 bits.
SASH_INLINE Vec nearest(Vec x) { return x + 0x1.8p23f - 0x1.8p23f; }
SASH_INLINE Shorts to_integers(Vec x) {
  return __builtin_convertvector(Bits(x + 0x1.8p23f), Shorts);
}

SASH_INLINE Vec gate_value(GateFunction function, Vec x) {
  if (function == GateFunction::kSigmoid) return 1 / (exp2(at_most(x * -kLog2E, 126)) + 1);
  // Softplus is max(x, 0) + log(1 + u) with u = e^-|x|, and that is 2 atanh(s) for an s up to 1/3.
  const Vec u = exp2(max(x, -x) * -kLog2E), s = u / (u + 2);
  Vec series{};
  for (int n = 15; n > 0; n -= 2) series = fma(series, s * s, splat(2.0f / n));
  return fma(series, s, max(Vec{}, x));
}

// The activation of `x`, times `other`.
SASH_INLINE Vec activate(Activation activation, Vec x, Vec other) {
  // All are x * sigmoid(z).
  Vec z = x;
  if (activation == Activation::kGelu) {
    // A minimax fit to the logit of the normal distribution, which leaves GELU within 8e-8.
    const Vec square = x * x;
    z = fma(splat(3.61872824e-9f), square, splat(-2.6729381e-7f));
    z = fma(fma(z, square, splat(7.94622759e-6f)), square, splat(-1.10555892e-4f));
    z = fma(fma(z, square, splat(-6.59094928e-5f)), square, splat(0.0726678227f));
    z = x * fma(z, square, splat(1.59576899f));
  } else if (activation == Activation::kGeluTanh) {  // z is 2 sqrt(2 / pi) (x + 0.044715 x^3)
    z = x * fma(x * x, splat(1.5957691216f * 0.044715f), splat(1.5957691216f));
  } else if (activation == Activation::kClampedSwiglu) {
    x = at_most(x, 7);
    z = x * 1.702f;
    other = max(splat(-7), at_most(other, 7)) + 1;
  }
  return x / (exp2(at_most(z * -kLog2E, 126)) + 1) * other;
}
