// The one product for every quantized format.
//
// A span's dot product is an exact integer, and spans add in order of depth. So a row has the same
// bits in any tile, whether the weights are read in place or were unpacked for many rows.

// clang-format off
#include "ops/integer_dots.h"
#include "ops/quantized_weights.h"
#include "ops/quantized_inputs.h"
// clang-format on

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
    // No format has both a minimum and a zero.
    constexpr bool kHasStarts = !Weights::kHasOffsets || kDot == DotKind::kSplit;
    const int part_count = kDot == kWideDot ? parts : 1;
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
        // Otherwise GCC loads the group's weights once for both parts, and spills them all.
        if constexpr (kDot == kWideDot) asm volatile("" ::: "memory");
#pragma GCC unroll 2
        for (int span = 0; span < kGroup / Weights::kSpan; ++span) {
          Ints sums[kSums] = {};
#pragma GCC unroll 16
          for (int turn = 0; turn < kSpanSteps; ++turn) {
            if (kHasStarts && turn == (kDot == DotKind::kSplit ? kSpanSteps / 2 : 0)) {
#pragma GCC unroll 24
              for (int i = 0; i < kSums; ++i)
                sums[i] = sums[i] * 256 + strip[i / kVectors * row_stride].starts[span];
            }
            const int step = span * kSpanSteps + step_in_turn<kDot>(turn, kSpanSteps);
            Bits values[kVectors];
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v) values[v] = weights.template of_step<kDot>(step, v);
#pragma GCC unroll 24
            for (int i = 0; i < kSums; ++i) {
              const Bits codes = strip[i / kVectors * row_stride].broadcast(step);
              sums[i] = add_step<kDot>(sums[i], values[i % kVectors], codes, step);
            }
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
            Vec total = fma(span_total<kDot>(sums[i]), scales[i % kVectors] * block.scale,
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

  // To keep the code small, tiles of more than four rows come in steps of `kRowStep`.
  template <int kRows, int kVectors, int kRowStep = 1, class Weights>
  void add_rows(Index rows, const Weights& weights) const {
    if constexpr (constexpr int kFewer = kRows - (kRows > 4 ? kRowStep : 1); kFewer > 0) {
      if (rows <= kFewer) return add_rows<kFewer, kVectors, kRowStep>(rows, weights);
    }
    add<kRows, kVectors>(weights);
  }
};

class IntegerRows final : public QuantizedRows {
  // Few rows read the weights in place, in tiles that are compiled for each format. With 16 lanes
  // a tile is tall enough that four of them are still faster than unpacking.
  static constexpr int kInPlaceRows = kPanelVectors == 1 ? 8 : std::min(4, kStripRows);
  static constexpr int kFewRows = kPanelVectors == 1 ? 32 : 4;

 public:
  IntegerRows(Index rows, const Matrix& matrix)
      : like_(matrix),
        kind_(dot_kind(layout_of(matrix.format), matrix.byte_inputs)),
        parts_(matrix.dtype == DType::kFloat32 && !matrix.byte_inputs ? 2 : 1),
        groups_(matrix.depth / kGroup),
        storage_((rows + 1) * groups_ * parts_ * sizeof(InputBlock<kWideDot>)) {
    // A tile of more than four rows may take one too many, whose results are dropped.
    if (rows > 4)
      with_kind([&]<DotKind kDot> {
        std::fill_n(block<kDot>(rows, 0), groups_ * parts_, InputBlock<kDot>{});
      });
  }

  void set(Index row, Index first, Index count, const float* x) const override {
    round(row, first, count, x);
  }
  void set(Index row, Index first, Index count, const BFloat16* x) const override {
    round(row, first, count, x);
  }

  void multiply(const Matrix& matrix, const OutputBlock& out) const override {
    for (Index r = 0; r < round_up(out.rows, 2); ++r)
      std::fill_n(out.c + r * out.c_stride, out.panels * kPanel, 0.0f);
    if (out.rows > kFewRows) {
      const Layout& layout = layout_of(matrix.format);
      return with_kind([&]<DotKind kDot> {
        if (layout.span == 16) {
          if (layout.has_minimum)
            return add_unpacked<kDot, UnpackedWeights<kDot == kWideDot, 16, true>>(matrix, out);
          return add_unpacked<kDot, UnpackedWeights<kDot == kWideDot, 16, false>>(matrix, out);
        }
        if (layout.has_minimum)
          return add_unpacked<kDot, UnpackedWeights<kDot == kWideDot, 32, true>>(matrix, out);
        add_unpacked<kDot, UnpackedWeights<kDot == kWideDot, 32, false>>(matrix, out);
      });
    }
    with_format(matrix.format, [&]<Format kFormat> {
      if (kind_ == kWideDot) return add_in_place<kWideDot, kFormat>(matrix, out);
      add_in_place<dot_kind(layout_of(kFormat), true), kFormat>(matrix, out);
    });
  }

 private:
  void round(Index row, Index first, Index count, const auto* x) const {
    with_kind([&]<DotKind kDot> {
      quantize_inputs(x, count, like_, parts_, block<kDot>(row, first / kGroup));
    });
  }

  template <class Body>
  void with_kind(const Body& body) const {
    if (kind_ == kWideDot) return body.template operator()<kWideDot>();
    if constexpr (kHasNarrowDot) {
      if (kind_ == DotKind::kNarrow) return body.template operator()<DotKind::kNarrow>();
    }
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
    const Index height = round_up(ceil_div(out.rows, ceil_div(out.rows, kInPlaceRows)), 2);
    for (Index panel = 0; panel < out.panels; ++panel) {
      const PackedWeights<kFormat> weights(matrix, out.first_output + panel * kPanel, 0);
      for (Index r = 0; r < out.rows; r += height) {
        tile<kDot>(out, r, panel, 0, groups_)
            .template add_rows<kInPlaceRows, kPanelVectors, 2>(std::min(height, out.rows - r),
                                                               weights);
      }
    }
  }

  template <DotKind kDot, class Weights>
  void add_unpacked(const Matrix& matrix, const OutputBlock& out) const {
    // This much depth stays in the L1 cache while all rows pass. Vectors of 8 lanes come fast
    // enough from the L2 cache, and a tile then starts and ends less often.
    constexpr Index kRunGroups = (kLanes == 8 ? 64 : 20) * 1024 / sizeof(typename Weights::Group);
    typename Weights::Group run[kRunGroups];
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
            work.template add_rows<kStripRows, kTileVectors>(out.rows - r, Weights{run});
          } else {
            work.template add_rows<kStripRows, kPanelVectors>(out.rows - r, Weights{run});
          }
        }
      }
    }
  }

  const Matrix& like_;
  const DotKind kind_;
  const int parts_;
  const Index groups_;
  const Scratch<std::byte> storage_;
};

inline std::unique_ptr<QuantizedRows> integer_rows(Index count, const Matrix& like) {
  return std::make_unique<IntegerRows>(count, like);
}

extern const IntegerProduct kIntegerProduct{integer_rows, dequantize_row};
