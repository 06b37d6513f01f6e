// Weights as codes of 4 or 8 bits, with a scale for each group of 32: making them, and multiplying
// by them as they are.
//
// The other side becomes 16-bit integers, with a scale for each row. In 8 bits, a model's few large
// features would cost more than the weights' rounding does; and without VNNI it would be no faster.
// A group's sum is exact, and groups add in order, so one row gives the same bits as many.
//
// A block is one group of one panel: 16-bit words as [word][16 columns][pair], then 16 scales.
// Field j of word w holds the pair of depths number w * fields + j, so shifts alone unpack it.

template <QuantType kQuantType>
struct Codes {
  static constexpr int kBits = kQuantType == QuantType::kInt8 ? 8 : 4, kFields = 16 / kBits;
  static constexpr int kWords = kGroup / 2 / kFields;

  SASH_INLINE static Pairs field(Pairs words, int j) {
    if constexpr (kQuantType == QuantType::kMxfp4) {
      return look_up(kDoubledFp4, (j < 2 ? words << (8 - 4 * j) : words >> (4 * j - 8)) & 0xf00) >>
             8;
    } else {
      return words << (16 - kBits * (j + 1)) >> (16 - kBits);
    }
  }
  SASH_INLINE static Vec scales(const std::uint8_t* block, Index column) {
    const std::uint8_t* all = block + code_bytes(kQuantType);
    if constexpr (kQuantType == QuantType::kMxfp4) {
      const auto* exponents = reinterpret_cast<const std::int8_t*>(all + column);
      return Vec((Bits(extend_bytes(exponents)) & 0xff) << 23) * 0.5f;
    } else {
      return load(reinterpret_cast<const Float16*>(all) + column);
    }
  }
};

// Calls body(Codes<quant_type>{}).
template <class Body>
void with_codes(QuantType quant_type, const Body& body) {
  if (quant_type == QuantType::kInt8) return body(Codes<QuantType::kInt8>{});
  if (quant_type == QuantType::kInt4) return body(Codes<QuantType::kInt4>{});
  body(Codes<QuantType::kMxfp4>{});
}

inline void put_codes(const Matrix& matrix, Index output, Index group, const std::uint16_t* codes) {
  const int bits = matrix.quant_type == QuantType::kInt8 ? 8 : 4, fields = 16 / bits;
  auto* words = reinterpret_cast<std::uint16_t*>(matrix.block_of(output, group));
  for (int w = 0; w < kGroup / 2 / fields; ++w) {
    for (int p = 0; p < 2; ++p) {
      unsigned word = 0;
      for (int j = 0; j < fields; ++j) {
        word |= (codes[2 * (w * fields + j) + p] & ((1u << bits) - 1)) << (bits * j);
      }
      words[(w * kPanel + output % kPanel) * 2 + p] = static_cast<std::uint16_t>(word);
    }
  }
}

// Tries a few steps around the one that puts the largest weight on the lowest code, fits each one's
// scale by least squares, and keeps the best. An error counts by its weight's magnitude: a plain
// fit shrinks the large weights, and the model then drifts further than with no fit at all.
inline float quantize_group(const float* weights, bool wide, std::uint16_t* codes) {
  const float levels = wide ? 128 : 8;
  Vec high{}, low{};
  for (Index i = 0; i < kGroup; i += kLanes) {
    high = max(high, load(weights + i));
    low = max(low, -load(weights + i));
  }
  const float top = max_lanes(high), bottom = max_lanes(low);
  const float peak = top > bottom ? top : -std::max(bottom, 1e-30f);
  const auto quantized = [&](Index i, float inverse) {
    return max(splat(-levels), at_most(nearest(load(weights + i) * inverse), levels - 1));
  };
  float least = kInfinity, scale = 0, chosen = 0;
  for (int trial = 0; trial < 9; ++trial) {
    const float steps = wide ? levels - trial : levels + 1 - 0.25f * trial;
    const float inverse = -steps / peak, step = -peak / steps;
    Vec errors{}, cross{}, squares{};
    for (Index i = 0; i < kGroup; i += kLanes) {
      const Vec weight = load(weights + i), code = quantized(i, inverse);
      const Vec magnitude = max(weight, -weight), error = weight - code * step;
      errors = fma(magnitude * error, error, errors);
      cross = fma(magnitude * code, error, cross);
      squares = fma(magnitude * code, code, squares);
    }
    const float product = sum_lanes(cross), nudge = product / std::max(1e-30f, sum_lanes(squares));
    const float left = sum_lanes(errors) - product * nudge;
    if (!(left >= least)) least = left, scale = step + nudge, chosen = inverse;
  }
  for (Index i = 0; i < kGroup; i += kLanes)
    write_lanes(codes + i, to_integers(quantized(i, chosen)), kLanes);
  return scale;
}

// An MXFP4 row comes as its groups, each 16 bytes of codes and then its exponent.
template <class T>
void pack_quantized_row(const Matrix& matrix, Index output, const void* rows, Index row) {
  const Index groups = matrix.depth / kGroup;
  for (Index group = 0; group < groups; ++group) {
    std::uint16_t codes[kGroup];
    std::uint8_t* scales = matrix.block_of(output, group) + code_bytes(matrix.quant_type);
    if (matrix.quant_type == QuantType::kMxfp4) {
      const auto* given =
          static_cast<const std::uint8_t*>(rows) + (row * groups + group) * kMxfp4Bytes;
      for (Index d = 0; d < kGroup; ++d) codes[d] = given[d / 2] >> (4 * (d % 2));
      scales[output % kPanel] = given[kGroup / 2];
    } else {
      float weights[kGroup] = {};
      convert(static_cast<const T*>(rows) + row * matrix.inputs + group * kGroup, weights,
              std::min(kGroup, matrix.inputs - group * kGroup));
      const float scale = quantize_group(weights, matrix.quant_type == QuantType::kInt8, codes);
      store(reinterpret_cast<Float16*>(scales) + output % kPanel, splat(scale), 1);
    }
    put_codes(matrix, output, group, codes);
  }
}

inline void unpack_quantized_row(const Matrix& matrix, Index output, float* out) {
  with_codes(matrix.quant_type, [&]<class Own>(Own) {
    const Index column = round_down(output % kPanel, kLanes), lane = output % kLanes;
    for (Index d = 0; d < matrix.inputs; d += 2) {
      const std::uint8_t* block = matrix.block_of(output, d / kGroup);
      const int pair = d % kGroup / 2;
      const auto words = read_lanes<Pairs>(block + (pair / Own::kFields * kPanel + column) * 4);
      const Pairs codes = Own::field(words, pair % Own::kFields);
      const float scale = Own::scales(block, column)[lane];
      out[d] = codes[2 * lane] * scale;
      if (d + 1 < matrix.inputs) out[d + 1] = codes[2 * lane + 1] * scale;
    }
  });
}

// Rows as integers. To be as exact as float32, a second part holds what the first rounds away.
class IntegerRows {
  static constexpr int kPanelVectors = kPanel / kLanes;
  static constexpr int kRows = std::min(6, kAccumulators / kPanelVectors);
  static constexpr float kLargest = 32767, kFinePart = 0x1p-15f;
  // A strip of rows stays in the L1 cache for this much depth, and four panels in the L2.
  static constexpr Index kRunGroups = 64, kAhead = 512;

  struct Tile {
    const std::int16_t* a;
    Index a_stride;
    const std::uint8_t* blocks;
    Index panel_stride, groups;
    float gain;
    float* c;
    Index c_stride;
  };

 public:
  IntegerRows(Index rows, Index depth, Index parts)
      : rows_(rows),
        depth_(depth),
        stride_(round_up(depth, 64) + 32),
        parts_(parts),
        data_(parts * rows * stride_),
        scales_(rows) {}

  template <class Operand>
  void set(Index row, const Operand* x) const {
    Vec largest = splat(1e-30f), poison{};
    for (Index i = 0; i < depth_; i += kLanes) {
      largest = max(largest, max(load(x + i), -load(x + i)));
      poison += load(x + i) * 0;  // a NaN must reach the output, and no integer can carry it
    }
    const float peak = max_lanes(largest), inverse = kLargest / peak;
    *scales_.at(row) = peak / kLargest + sum_lanes(poison);
    for (Index i = 0; i < depth_; i += kLanes) {
      const Vec scaled = load(x + i) * inverse;
      write_lanes(data_.at(row * stride_ + i), to_integers(scaled), kLanes);
      if (parts_ == 1) continue;
      const Shorts fine = to_integers((scaled - nearest(scaled)) / kFinePart);
      write_lanes(data_.at((rows_ + row) * stride_ + i), fine, kLanes);
    }
  }

  // c[rows, 16 * panels] = these rows from `first` on, times the matrix's outputs from `output` on.
  void multiply(const Matrix& matrix, Index first, Index rows, Index output, Index panels, float* c,
                Index c_stride) const {
    for (Index r = 0; r < rows; ++r) std::fill_n(c + r * c_stride, panels * kPanel, 0.0f);
    const Index groups = depth_ / kGroup, run = ceil_div(groups, ceil_div(groups, kRunGroups));
    with_codes(matrix.quant_type, [&]<QuantType kQuantType>(Codes<kQuantType>) {
      for (Index group = 0; group < groups; group += run) {
        for (Index part = 0; part < parts_; ++part) {
          for (Index r = 0; r < rows; r += kRows) {
            with_rows<kQuantType, kRows>(
                {data_.at((part * rows_ + first + r) * stride_ + group * kGroup), stride_,
                 matrix.block_of(output, group), groups * block_bytes(kQuantType),
                 std::min(run, groups - group), part ? kFinePart : 1, c + r * c_stride, c_stride},
                rows - r, panels);
          }
        }
      }
    });
    for (Index r = 0; r < rows; ++r) {
      for (float *sum = c + r * c_stride, *end = sum + panels * kPanel; sum != end; sum += kLanes) {
        store(sum, load(sum) * *scales_.at(first + r));
      }
    }
  }

 private:
  template <QuantType kQuantType, int kTileRows>
  SASH_INLINE static void with_rows(const Tile& work, Index rows, Index panels) {
    if constexpr (kTileRows > 1) {
      if (rows < kTileRows) return with_rows<kQuantType, kTileRows - 1>(work, rows, panels);
    }
    constexpr unsigned kFit = std::min(4, kAccumulators / kPanelVectors / kTileRows);
    from_panel<kQuantType, kTileRows, std::bit_floor(kFit)>(work, 0, panels);
  }

  template <QuantType kQuantType, int kTileRows, int kPanels>
  SASH_INLINE static void from_panel(const Tile& work, Index panel, Index panels) {
    for (; panel + kPanels <= panels; panel += kPanels) {
      tile<kQuantType, kTileRows, kPanels * kPanelVectors>(work, panel);
    }
    if constexpr (kPanels > 1) from_panel<kQuantType, kTileRows, 1>(work, panel, panels);
  }

  template <QuantType kQuantType, int kTileRows, int kVectors>
  [[gnu::noinline]] static void tile(const Tile& work, Index panel) {
    using Own = Codes<kQuantType>;
    const Index a_stride = work.a_stride, panel_stride = work.panel_stride,
                c_stride = work.c_stride;
    const std::int16_t* a = work.a;
    const std::uint8_t* block = work.blocks + panel * panel_stride;
    float* const c = work.c + panel * kPanel;
    const auto block_of = [&](int v) { return block + v / kPanelVectors * panel_stride; };

    for (Index group = 0; group < work.groups; ++group, block += block_bytes(kQuantType)) {
      Ints sums[kTileRows][kVectors] = {};
#pragma GCC unroll 1
      for (int w = 0; w < Own::kWords; ++w, a += 2 * Own::kFields) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; v += kPanelVectors) prefetch(block_of(v) + w * 64, kAhead);
        // The shorter side's operands stay in registers while the other's pass.
        constexpr int kHeld = kVectors > kTileRows ? 1 : kVectors;
#pragma GCC unroll 16
        for (int first = 0; first < kVectors; first += kHeld) {
#pragma GCC unroll 4
          for (int j = 0; j < Own::kFields; ++j) {
            // Reading the words again is cheaper than the registers to keep them.
            if (kHeld > 1) asm volatile("" ::: "memory");
            Pairs codes[kHeld];
#pragma GCC unroll 4
            for (int v = first; v < first + kHeld; ++v) {
              const auto* words = block_of(v) + (w * kPanel + v % kPanelVectors * kLanes) * 4;
              codes[v - first] = Own::field(read_lanes<Pairs>(words), j);
            }
#pragma GCC unroll 24
            for (int i = 0; i < kTileRows * kHeld; ++i) {
              std::int32_t pair;
              std::memcpy(&pair, a + i / kHeld * a_stride + 2 * j, sizeof pair);
              Ints& sum = sums[i / kHeld][first + i % kHeld];
              sum = dot_pairs(sum, Pairs(pair + Ints{}), codes[i % kHeld]);
            }
          }
        }
      }
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        const Vec scale = Own::scales(block_of(v), v % kPanelVectors * kLanes) * work.gain;
#pragma GCC unroll 6
        for (int r = 0; r < kTileRows; ++r) {
          float* sum = c + r * c_stride + v * kLanes;
          store(sum, fma(__builtin_convertvector(sums[r][v], Vec), scale, load(sum)));
        }
      }
    }
  }

  const Index rows_, depth_, stride_, parts_;
  const Scratch<std::int16_t> data_;
  const Scratch<float> scales_;
};
