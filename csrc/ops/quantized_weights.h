// Reads quantized panels as vectors: from the layout of formats.h, or from a copy with whole bytes.
//
// Both readers give, for a group of 32 depths and for vector `v` of the outputs, the unsigned
// values that each step of a dot product takes, and each span's scale and offset: weight = scale *
// (value - zero) + offset.

constexpr int kQuads = kGroup / 4;

template <Format kFormat>
class PackedWeights {
  static constexpr Layout kLayout = layout_of(kFormat);
  // Far enough that memory keeps streaming while several rows are multiplied.
  static constexpr Index kPrefetchDistance = 4096;

 public:
  static constexpr int kSpan = kLayout.span;
  static constexpr bool kHasOffsets = kLayout.has_minimum;

  // One panel, from `group` on.
  SASH_INLINE PackedWeights(const Matrix& matrix, Index output, Index group)
      : block_(matrix.block_of(output, group)), group_(group % kLayout.groups) {}

  SASH_INLINE void next_group() {
    constexpr int kGroupBytes = kLayout.bytes() / kLayout.groups;
#pragma GCC unroll 9
    for (int line = 0; line < kGroupBytes; line += 64)
      prefetch(block_ + group_ * kGroupBytes + line, kPrefetchDistance);
    if (kLayout.groups == 1 || ++group_ == kLayout.groups) block_ += kLayout.bytes(), group_ = 0;
  }

  SASH_INLINE Bits values(int quad, int v) const {
    const Bits codes =
        plane<8>(quad, v) | plane<4>(quad, v) | plane<2>(quad, v) | plane<1>(quad, v);
    if constexpr (!kLayout.looks_up) return codes;
    return look_up(kLayout.exponent_scale ? kFp4TimesTwo : kIq4Values, codes);
  }

  template <DotKind kDot>
  SASH_INLINE Bits of_step(int step, int v) const {
    return weights_of_step<kDot>(values(step / kStepsPerQuad<kDot>, v), step);
  }

  SASH_INLINE Vec scale(int span, int v) const {
    if constexpr (kLayout.exponent_scale) {
      // 2^(exponent - 128), since the values are doubled. The lowest two are subnormal.
      const auto* exponents = reinterpret_cast<const std::int8_t*>(block_) + v * kLanes;
      const Ints exponent = extend_bytes(exponents) & 0xff;
      return Vec(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    }
    return times_factor(0, span, v);
  }
  SASH_INLINE Vec offset(int span, int v) const { return times_factor(1, span, v); }

 private:
  SASH_INLINE Bits word_at(int offset, int v) const {
    return read_lanes<Bits>(block_ + offset + v * kLanes * 4);
  }

  template <int kPlane>
  SASH_INLINE Bits plane(int quad, int v) const {
    if constexpr (!(kLayout.bits & kPlane)) return Bits{};
    const auto [word, shift, place] = field_of(kLayout.bits, kPlane, quad);
    const Bits fields = word_at(kLayout.codes(0) + (group_ * kLayout.bits + word) * kWordBytes, v);
    const std::uint32_t mask = ((1u << kPlane) - 1) * 0x01010101 << place;
    return (shift > place ? fields >> (shift - place) : fields << (place - shift)) & mask;
  }

  // `kind` is 0 for the scale, and 1 for the minimum.
  SASH_INLINE Vec times_factor(int kind, int span, int v) const {
    const Vec base = load(reinterpret_cast<const Float16*>(block_) + kind * kPanel + v * kLanes);
    if constexpr (kLayout.factor_bits == 0) return base;
    const unsigned bit =
        (kind * kLayout.spans() + group_ * (kGroup / kSpan) + span) * kLayout.factor_bits;
    const int word = kLayout.factors() + bit / 32 * kWordBytes;
    Bits factor = word_at(word, v) >> bit % 32;
    if (kLayout.factor_bits == 6 && bit % 32 > 26)
      factor |= word_at(word + kWordBytes, v) << (32 - bit % 32);
    const Ints centered = Ints(factor & ((1u << kLayout.factor_bits) - 1)) - kLayout.factor_zero;
    return base * __builtin_convertvector(centered, Vec);
  }

  const std::uint8_t* block_;
  int group_;  // within the block
};

// The largest tile. Two panels only where its totals then still fit in registers beside its sums.
constexpr int kTilePanels = 4 * kStripRows * kPanelVectors <= kAccumulators ? 2 : 1;
constexpr int kTileVectors = kTilePanels * kPanelVectors;

// One group of a tile's panels. Unpacking into it pays when many rows then read it.
template <bool kWide>
struct UnpackedGroup {
  static constexpr DotKind kDot = kWide ? kWideDot : DotKind::kQuads;
  static constexpr int kSteps = kQuads * kStepsPerQuad<kDot>;
  Bits values[kSteps][kTileVectors];
  Vec scales[2][kTileVectors], offsets[2][kTileVectors];
};

template <bool kWide, int kSpanSize, bool kWithOffsets>
struct UnpackedWeights {
  using Group = UnpackedGroup<kWide>;
  static constexpr int kSpan = kSpanSize;
  static constexpr bool kHasOffsets = kWithOffsets;
  SASH_INLINE void next_group() { ++group; }
  template <DotKind>
  SASH_INLINE Bits of_step(int step, int v) const {
    return group->values[step][v];
  }
  SASH_INLINE Vec scale(int span, int v) const { return group->scales[span][v]; }
  SASH_INLINE Vec offset(int span, int v) const { return group->offsets[span][v]; }

  const Group* group;
};

// Fills one panel of `groups` consecutive groups.
template <Format kFormat, class Group>
[[gnu::noinline]] void unpack(PackedWeights<kFormat> weights, Index groups, Group* to, int panel) {
  for (const Group* end = to + groups; to != end; ++to, weights.next_group()) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const int vector = panel * kPanelVectors + v;
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuads; ++quad) {
        constexpr int kSteps = Group::kSteps / kQuads;
        const Bits values = weights.values(quad, v);
#pragma GCC unroll 2
        for (int step = quad * kSteps; step < (quad + 1) * kSteps; ++step)
          to->values[step][vector] = weights_of_step<Group::kDot>(values, step);
      }
      for (int span = 0; span < kGroup / weights.kSpan; ++span) {
        to->scales[span][vector] = weights.scale(span, v);
        if (weights.kHasOffsets) to->offsets[span][vector] = weights.offset(span, v);
      }
    }
  }
}

template <class Group>
void unpack(const Matrix& matrix, Index output, Index group, Index groups, Group* to, int panel) {
  with_format(matrix.format, [&]<Format kFormat> {
    unpack(PackedWeights<kFormat>(matrix, output, group), groups, to, panel);
  });
}

inline void dequantize_row(const Matrix& matrix, Index output, float* out) {
  const Layout& layout = layout_of(matrix.format);
  const Index v = output % kPanel / kLanes, lane = output % kLanes;
  UnpackedGroup<false> group;
  for (Index d = 0; d < matrix.inputs; ++d) {
    if (d % kGroup == 0) unpack(matrix, output, d / kGroup, 1, &group, 0);
    const int value = group.values[d % kGroup / 4][v][lane] >> (d % 4 * 8) & 0xff;
    const Index span = d % kGroup >= layout.span;
    const float scale = group.scales[span][v][lane];
    const int code = value - layout.zero;
    out[d] = scale * static_cast<float>(code);
    // Threads flush a subnormal product to zero. Its bits are a multiple of the subnormal scale's.
    if (layout.exponent_scale && out[d] == 0)
      out[d] =
          std::copysign(std::bit_cast<float>(std::bit_cast<int>(scale) * std::abs(code)), out[d]);
    if (layout.has_minimum) out[d] += group.offsets[span][v][lane];
  }
}
