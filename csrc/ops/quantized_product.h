// The one product for every quantized format.
//
// A span's dot product is an exact integer, and spans add in order of depth. So a row has the same
// bits in any tile, whether the weights are read in place or were unpacked for many rows.

// A step takes 32 bits of inputs: a quad, or for kPairs half of one.
template <DotKind kDot>
constexpr int kStepsPerQuad = kDot == DotKind::kPairs ? 2 : 1;

template <DotKind kDot, class Weights>
SASH_INLINE Bits weights_of_step(const Weights& weights, int step, int v) {
  const Bits values = weights.values(step / kStepsPerQuad<kDot>, v);
  if constexpr (kDot != DotKind::kPairs) return values;
  return step % 2 ? Bits(Halves(values) >> 8) : values & 0x00ff00ff;
}

template <DotKind kDot>
SASH_INLINE Ints add_step(Ints sum, Bits weights, const InputBlock<kDot>& block, int step) {
  std::uint32_t codes;
  std::memcpy(&codes, block.codes + step * 4 / kStepsPerQuad<kDot>, sizeof codes);
  const Bits inputs = codes + Bits{};
  if constexpr (kDot == DotKind::kPairs) {
    return dot_pairs(sum, Pairs(weights), Pairs(inputs));
  } else if constexpr (kDot == DotKind::kNarrow) {
    return in_register(Ints(Halves(sum) + Halves(multiply_bytes(weights, inputs))));
  } else {
#ifdef SASH_VNNI
    return dot_quads(sum, weights, inputs);
#else
    return dot_pairs(sum, multiply_bytes(weights, inputs), Pairs{} + 1);
#endif
  }
}

template <DotKind kDot>
struct QuantizedTile {
  const InputBlock<kDot>* inputs;
  Index inputs_stride, groups;
  int parts;
  float* c;
  Index c_stride;

  // c[kRows, kVectors] += inputs * weights.
  template <int kRows, int kVectors, class Weights>
  [[gnu::noinline]] void add(Weights weights) const {
    constexpr int kSums = kRows * kVectors, kSpanSteps = Weights::kSpan / 4 * kStepsPerQuad<kDot>;
    constexpr bool kTotalsFit = 2 * kSums <= kAccumulators;  // in registers, beside the sums
    const int part_count = kDot == DotKind::kPairs ? parts : 1;
    const InputBlock<kDot>* strip = inputs;
    float* const out = c;
    const Index stride = c_stride, row_stride = inputs_stride;
    const auto place_of = [&](int i) {
      return out + i / kVectors * stride + i % kVectors * kLanes;
    };

    Vec totals[kSums];
#pragma GCC unroll 24
    for (int i = 0; i < kSums * kTotalsFit; ++i) totals[i] = load(place_of(i));
    for (Index left = groups; left > 0; --left, weights.next_group()) {
      for (int part = 0; part < part_count; ++part, ++strip) {
#pragma GCC unroll 2
        for (int span = 0; span < kGroup / Weights::kSpan; ++span) {
          Ints sums[kSums];
#pragma GCC unroll 24
          for (int i = 0; i < kSums; ++i)
            sums[i] = strip[i / kVectors * row_stride].starts[span] + Ints{};
#pragma GCC unroll 16
          for (int step = span * kSpanSteps; step < (span + 1) * kSpanSteps; ++step) {
            Bits values[kVectors];
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v) values[v] = weights_of_step<kDot>(weights, step, v);
#pragma GCC unroll 24
            for (int i = 0; i < kSums; ++i)
              sums[i] =
                  add_step(sums[i], values[i % kVectors], strip[i / kVectors * row_stride], step);
          }
          Vec scales[kVectors], offsets[kVectors] = {};
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            scales[v] = weights.scale(span, v);
            if constexpr (Weights::kHasOffsets) offsets[v] = weights.offset(span, v);
          }
#pragma GCC unroll 24
          for (int i = 0; i < kSums; ++i) {
            const InputBlock<kDot>& block = strip[i / kVectors * row_stride];
            if (kDot == DotKind::kNarrow) sums[i] = dot_pairs(Ints{}, Pairs(sums[i]), Pairs{} + 1);
            Vec total =
                fma(__builtin_convertvector(sums[i], Vec), scales[i % kVectors] * block.scale,
                    kTotalsFit ? totals[i] : load(place_of(i)));
            if constexpr (Weights::kHasOffsets)
              total = fma(offsets[i % kVectors], splat(block.sums[span]), total);
            kTotalsFit ? void(totals[i] = total) : store(place_of(i), total);
          }
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kSums * kTotalsFit; ++i) store(place_of(i), totals[i]);
  }

  template <int kRows, int kVectors, class Weights>
  void add_rows(Index rows, const Weights& weights) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) return add_rows<kRows - 1, kVectors>(rows, weights);
    }
    add<kRows, kVectors>(weights);
  }
};

// The outputs of one task: c[rows, 16 * panels], for the rows from `first_row` on.
struct OutputBlock {
  Index first_row, rows, first_output, panels;
  float* c;
  Index c_stride;
};

// Rows in the form that a quantized matrix multiplies.
class QuantizedRows {
  // Up to this many rows read the weights in place. Each count is compiled for each format.
  static constexpr int kFewRows = std::min(4, kStripRows);
  // This much depth, unpacked, stays in the L1 cache while all rows pass.
  static constexpr Index kRunGroups = 20 * 1024 / sizeof(UnpackedGroup);

 public:
  QuantizedRows(Index rows, const Matrix& matrix)
      : kind_(dot_kind(layout_of(matrix.format), matrix.byte_inputs)),
        parts_(matrix.dtype == DType::kFloat32 && !matrix.byte_inputs ? 2 : 1),
        groups_(matrix.depth / kGroup),
        storage_(rows * groups_ * parts_ * sizeof(InputBlock<DotKind::kPairs>)) {}

  template <class Operand>
  void set(Index row, const Operand* x, const Matrix& matrix) const {
    with_kind([&]<DotKind kDot> { quantize_inputs(x, matrix, parts_, block<kDot>(row, 0)); });
  }

  void multiply(const Matrix& matrix, const OutputBlock& out) const {
    for (Index r = 0; r < out.rows; ++r)
      std::fill_n(out.c + r * out.c_stride, out.panels * kPanel, 0.0f);
    if (out.rows > kFewRows) {
      const Layout& layout = layout_of(matrix.format);
      return with_kind([&]<DotKind kDot> {
        if (layout.span == 16) {
          if (layout.has_minimum) return add_unpacked<kDot, UnpackedWeights<16, true>>(matrix, out);
          return add_unpacked<kDot, UnpackedWeights<16, false>>(matrix, out);
        }
        if (layout.has_minimum) return add_unpacked<kDot, UnpackedWeights<32, true>>(matrix, out);
        add_unpacked<kDot, UnpackedWeights<32, false>>(matrix, out);
      });
    }
    with_format(matrix.format, [&]<Format kFormat> {
      if (kind_ == DotKind::kPairs) return add_in_place<DotKind::kPairs, kFormat>(matrix, out);
      add_in_place<dot_kind(layout_of(kFormat), true), kFormat>(matrix, out);
    });
  }

 private:
  template <class Body>
  void with_kind(const Body& body) const {
    if (kind_ == DotKind::kPairs) return body.template operator()<DotKind::kPairs>();
#ifndef SASH_VNNI
    if (kind_ == DotKind::kNarrow) return body.template operator()<DotKind::kNarrow>();
#endif
    body.template operator()<DotKind::kQuads>();
  }

  template <DotKind kDot>
  InputBlock<kDot>* block(Index row, Index group) const {
    return reinterpret_cast<InputBlock<kDot>*>(storage_.at(0)) + (row * groups_ + group) * parts_;
  }

  template <DotKind kDot>
  QuantizedTile<kDot> tile(const OutputBlock& out, Index row, Index panel, Index group,
                           Index groups) const {
    return {block<kDot>(out.first_row + row, group),     groups_ * parts_, groups, parts_,
            out.c + row * out.c_stride + panel * kPanel, out.c_stride};
  }

  template <DotKind kDot, Format kFormat>
  void add_in_place(const Matrix& matrix, const OutputBlock& out) const {
    for (Index panel = 0; panel < out.panels; ++panel) {
      const PackedWeights<kFormat> weights(matrix, out.first_output + panel * kPanel, 0);
      tile<kDot>(out, 0, panel, 0, groups_)
          .template add_rows<kFewRows, kPanelVectors>(out.rows, weights);
    }
  }

  template <DotKind kDot, class Weights>
  void add_unpacked(const Matrix& matrix, const OutputBlock& out) const {
    UnpackedGroup run[kRunGroups];
    const Index length = ceil_div(groups_, ceil_div(groups_, kRunGroups));
    for (Index first = 0; first < out.panels; first += kTilePanels) {
      const int panels = std::min<Index>(kTilePanels, out.panels - first);
      for (Index group = 0; group < groups_; group += length) {
        const Index groups = std::min(length, groups_ - group);
        for (int panel = 0; panel < panels; ++panel)
          unpack(matrix, out.first_output + (first + panel) * kPanel, group, groups, run, panel);
        for (Index r = 0; r < out.rows; r += kStripRows) {
          const auto work = tile<kDot>(out, r, first, group, groups);
          if (panels == kTilePanels) {
            work.template add_rows<kStripRows, UnpackedGroup::kVectors>(out.rows - r, Weights{run});
          } else {
            work.template add_rows<kStripRows, kPanelVectors>(out.rows - r, Weights{run});
          }
        }
      }
    }
  }

  const DotKind kind_;
  const int parts_;
  const Index groups_;
  const Scratch<std::byte> storage_;
};
