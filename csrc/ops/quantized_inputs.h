// Rounds a product's inputs to integers, in blocks of 32 with a scale each.
//
// They have 8 bits if the matrix asks for it. Otherwise they have 16, and for float32 accuracy a
// second part holds what the first leaves over.

template <DotKind kDot>
struct InputBlock {
  std::conditional_t<kDot == kWideDot, std::int16_t, std::int8_t> codes[kGroup];
  float scale;
  std::int32_t starts[2];  // for each span, -zero * the sum of codes: where its dot product starts
  float sums[2];           // for each span, scale * the sum of codes, which the offsets multiply

  SASH_INLINE Bits broadcast(int step) const {
    std::uint32_t word;
    std::memcpy(&word, codes + step * 4 / kStepsPerQuad<kDot>, sizeof word);
    return word + Bits{};
  }
};

template <int... kLane>
SASH_INLINE Vec evens_first(Vec x, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(x, x, (kLane % 4 == 1 || kLane % 4 == 2 ? kLane ^ 3 : kLane)...);
}

// `codes` are whole numbers.
template <DotKind kDot>
SASH_INLINE void fill_block(InputBlock<kDot>& block, const Vec* codes, float scale,
                            const Layout& layout) {
  constexpr int kVectors = kGroup / kLanes;
  std::int16_t wide[kGroup];
  Vec halves[2] = {};
  for (int i = 0; i < kVectors; ++i) {
    const Vec paired = evens_first(codes[i], std::make_integer_sequence<int, kLanes>{});
    write_lanes(wide + i * kLanes, to_integers(kDot == DotKind::kPairs ? paired : codes[i]),
                kLanes);
    halves[i / (kVectors / 2)] += codes[i];
  }
  std::copy_n(wide, kGroup, block.codes);
  block.scale = scale;
  if (layout.span == kGroup) halves[0] += halves[1];
  for (int span = 0; span < 2 && span * layout.span < kGroup; ++span) {
    const Vec quad = fold<4>(halves[span], [&](Vec a, Vec b) { return a + b; });
    const float low = quad[0] + quad[1], high = quad[2] + quad[3];
    const auto start = [&](float sum) { return std::uint32_t(-layout.zero * std::int32_t(sum)); };
    block.starts[span] =
        kDot == DotKind::kNarrow ? (start(low) & 0xffff) | start(high) << 16 : start(low + high);
    block.sums[span] = (low + high) * scale;
  }
  if constexpr (kDot == DotKind::kSplit) {
    auto* bytes = reinterpret_cast<std::uint8_t*>(block.codes);
    for (int d = 0; d < kGroup; ++d)
      bytes[d / 4 * 8 + d % 4] = wide[d] >> 8, bytes[d / 4 * 8 + 4 + d % 4] = wide[d] & 0xff;
    for (int first = 0; first < kGroup; first += layout.span) {
      for (int d = first; d < first + layout.span; ++d)
        block.starts[first > 0] += kSplitOffset * (wide[d] & ~0xff);
    }
  }
}

// Fills the blocks, as [group][part], for `count` inputs. They are padded to a whole group.
template <DotKind kDot, class Operand>
void quantize_inputs(const Operand* x, Index count, const Matrix& matrix, int parts,
                     InputBlock<kDot>* block) {
  constexpr int kVectors = kGroup / kLanes;
  constexpr float kResidualScale = 0x1p-15f;
  const Layout layout = layout_of(matrix.format);
  const float largest_code = matrix.byte_inputs ? 127 : 32767;
  // As integers, magnitudes keep their order and a NaN is the largest, so it reaches the output.
  const auto larger = [&](Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };
  for (const Operand* end = x + count; x < end; x += kGroup) {
    Vec largest = splat(1e-25f), scaled[kVectors], codes[kVectors];
    for (int i = 0; i < kVectors; ++i)
      largest = larger(largest, Vec(Bits(load(x + i * kLanes)) & 0x7fffffff));
    const float peak = reduce(largest, larger);
    for (int i = 0; i < kVectors; ++i) {
      scaled[i] = load(x + i * kLanes) * (largest_code / peak);
      if (!(peak < kInfinity)) scaled[i] = Vec{};
    }
    float scale = peak / largest_code;
    for (int part = 0; part < parts; ++part, ++block, scale *= kResidualScale) {
      for (int i = 0; i < kVectors; ++i) {
        codes[i] = nearest(scaled[i]);
        scaled[i] = (scaled[i] - codes[i]) / kResidualScale;
      }
      fill_block(*block, codes, scale, layout);
    }
  }
}
