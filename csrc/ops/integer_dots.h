// The ways to multiply a quad of integer inputs by a quad of unsigned weights. All are exact, so
// they give the same bits.

enum class DotKind {
  kQuads,   // bytes, added in 32 bits
  kNarrow,  // bytes, added in 16 bits for a whole span: (d0, d1) in one half, (d2, d3) in the other
  kPairs,   // int16, in the order d0, d2, d1, d3, since the weights' even bytes are widened first
  kSplit,   // int16 on Arm, as a quad of high bytes and a quad of low ones
};

#ifdef SASH_SDOT
constexpr DotKind kWideDot = DotKind::kSplit;
#else
constexpr DotKind kWideDot = DotKind::kPairs;
#endif

#if defined(SASH_SDOT) || defined(SASH_VNNI)
constexpr bool kHasNarrowDot = false;
#else
constexpr bool kHasNarrowDot = true;
#endif

constexpr DotKind dot_kind(const Layout& layout, bool byte_inputs) {
  if (!byte_inputs || layout.bits == 8) return kWideDot;
  if (kWideDot == DotKind::kSplit && layout.largest_value() > INT8_MAX) return kWideDot;  // signed
  if (!kHasNarrowDot) return DotKind::kQuads;
  if (layout.largest_value() * 127 * 2 > INT16_MAX) return kWideDot;  // it would saturate
  // A sum may wrap on its way, as long as its end fits.
  const int largest = std::max(layout.zero, layout.largest_value() - layout.zero);
  return largest * 127 * layout.span / 2 <= INT16_MAX ? DotKind::kNarrow : DotKind::kQuads;
}

// A step takes 32 bits of inputs: a quad of bytes, or half a quad of int16.
template <DotKind kDot>
constexpr int kStepsPerQuad = kDot == kWideDot ? 2 : 1;

// The step that a span of `steps` takes in turn `i`. kSplit takes all its high bytes first.
template <DotKind kDot>
constexpr int step_in_turn(int i, int steps) {
  return kDot == DotKind::kSplit ? 2 * i % steps + 2 * i / steps : i;
}

// sdot takes signed weights, so for the high bytes they are lowered by this.
constexpr int kSplitOffset = 128;

template <DotKind kDot>
SASH_INLINE Bits weights_of_step(Bits quads, int step) {
  if (kDot == DotKind::kPairs) return step % 2 ? Bits(Halves(quads) >> 8) : quads & 0x00ff00ff;
  return kDot == DotKind::kSplit && step % 2 == 0 ? quads ^ kSplitOffset * 0x01010101u : quads;
}

template <DotKind kDot>
SASH_INLINE Ints add_step(Ints sum, Bits weights, Bits inputs, [[maybe_unused]] int step) {
#if defined(SASH_SDOT)
  if (kDot == DotKind::kSplit && step % 2) return dot_unsigned_quads(sum, weights, inputs);
  return dot_signed_quads(sum, weights, inputs);
#else
  if (kDot == DotKind::kPairs) return dot_pairs(sum, Pairs(weights), Pairs(inputs));
#ifdef SASH_VNNI
  return dot_quads(sum, weights, inputs);
#else
  const Pairs products = multiply_bytes(weights, inputs);
  if (kDot == DotKind::kNarrow) return in_register(Ints(Halves(sum) + Halves(products)));
  return dot_pairs(sum, products, Pairs{} + 1);
#endif
#endif
}

template <DotKind kDot>
SASH_INLINE Vec span_total(Ints sum) {
#ifndef SASH_SDOT
  if (kDot == DotKind::kNarrow) sum = dot_pairs(Ints{}, Pairs(sum), Pairs{} + 1);
#endif
  return __builtin_convertvector(sum, Vec);
}
