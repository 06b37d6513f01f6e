// Quantizes weights to 4- or 8-bit codes with one scale per group of 32, and multiplies by them
// without dequantizing.
//
// Activations are quantized to int16, with one scale per row. With int8, outlier features would add
// more error than the weights' quantization does, and without VNNI it would be no faster. A group's
// sum is exact and groups add in order, so a row's result is bit-identical in any batch.
//
// A block is one group of one panel: 16-bit words as [word][16 columns][pair], then 16 scales.
// Field j of word w holds the pair of depths number w * fields + j, so shifts alone unpack it.

template <QuantType kQuantType>
struct BlockFormat {
  static constexpr int kBits = kQuantType == QuantType::kInt8 ? 8 : 4, kFields = 16 / kBits;
  static constexpr int kWords = kGroup / 2 / kFields;

  SASH_INLINE static Pairs field(Pairs words, int j) {
    if constexpr (kQuantType == QuantType::kMxfp4) {
      return look_up(kFp4TimesTwo, (j < 2 ? words << (8 - 4 * j) : words >> (4 * j - 8)) & 0xf00) >>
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

// Calls body(BlockFormat<quant_type>{}), turning the run-time type into a template argument.
template <class Body>
void with_format(QuantType quant_type, const Body& body) {
  if (quant_type == QuantType::kInt8) return body(BlockFormat<QuantType::kInt8>{});
  if (quant_type == QuantType::kInt4) return body(BlockFormat<QuantType::kInt4>{});
  body(BlockFormat<QuantType::kMxfp4>{});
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

// Quantizes one group and returns its scale. Tries nine step sizes near the one that maps the
// largest magnitude to the most negative code, refits each scale by least squares, and keeps the
// best. Errors are weighted by |weight|: an unweighted fit shrinks the large weights, which hurts
// the model more than not fitting at all.
inline float quantize_group(const float* weights, bool is_int8, std::uint16_t* codes) {
  const float levels = is_int8 ? 128 : 8;
  Vec high{}, low{};
  for (Index i = 0; i < kGroup; i += kLanes) {
    high = max(high, load(weights + i));
    low = max(low, -load(weights + i));
  }
  const float top = max_lanes(high), bottom = max_lanes(low);
  const float peak = top > bottom ? top : -std::max(bottom, 1e-30f);
  const auto quantize = [&](Index i, float inverse) {
    return max(splat(-levels), at_most(nearest(load(weights + i) * inverse), levels - 1));
  };
  float best_error = kInfinity, scale = 0, best_inverse = 0;
  for (int trial = 0; trial < 9; ++trial) {
    const float steps = is_int8 ? levels - trial : levels + 1 - 0.25f * trial;
    const float inverse = -steps / peak, step = -peak / steps;
    Vec errors{}, cross{}, squares{};
    for (Index i = 0; i < kGroup; i += kLanes) {
      const Vec weight = load(weights + i), code = quantize(i, inverse);
      const Vec magnitude = max(weight, -weight), error = weight - code * step;
      errors = fma(magnitude * error, error, errors);
      cross = fma(magnitude * code, error, cross);
      squares = fma(magnitude * code, code, squares);
    }
    const float product = sum_lanes(cross),
                correction = product / std::max(1e-30f, sum_lanes(squares));
    const float fit_error = sum_lanes(errors) - product * correction;
    if (!(fit_error >= best_error))
      best_error = fit_error, scale = step + correction, best_inverse = inverse;
  }
  for (Index i = 0; i < kGroup; i += kLanes)
    write_lanes(codes + i, to_integers(quantize(i, best_inverse)), kLanes);
  return scale;
}

// MXFP4 rows arrive quantized (per group, 16 code bytes and an exponent) and are only repacked.
template <class T>
void pack_quantized_row(const Matrix& matrix, Index output, const void* row) {
  const Index groups = matrix.depth / kGroup;
  for (Index group = 0; group < groups; ++group) {
    std::uint16_t codes[kGroup];
    std::uint8_t* scales = matrix.block_of(output, group) + code_bytes(matrix.quant_type);
    if (matrix.quant_type == QuantType::kMxfp4) {
      const auto* source = static_cast<const std::uint8_t*>(row) + group * kMxfp4Bytes;
      for (Index d = 0; d < kGroup; ++d) codes[d] = source[d / 2] >> (4 * (d % 2));
      scales[output % kPanel] = source[kGroup / 2];
    } else {
      float weights[kGroup] = {};
      convert(static_cast<const T*>(row) + group * kGroup, weights,
              std::min(kGroup, matrix.inputs - group * kGroup));
      const float scale = quantize_group(weights, matrix.quant_type == QuantType::kInt8, codes);
      store(reinterpret_cast<Float16*>(scales) + output % kPanel, splat(scale), 1);
    }
    put_codes(matrix, output, group, codes);
  }
}

inline void unpack_quantized_row(const Matrix& matrix, Index output, float* out) {
  with_format(matrix.quant_type, [&]<class Format>(Format) {
    const Index column = round_down(output % kPanel, kLanes), lane = output % kLanes;
    for (Index d = 0; d < matrix.inputs; d += 2) {
      const std::uint8_t* block = matrix.block_of(output, d / kGroup);
      const int pair = d % kGroup / 2;
      const auto words = read_lanes<Pairs>(block + (pair / Format::kFields * kPanel + column) * 4);
      const Pairs codes = Format::field(words, pair % Format::kFields);
      const float scale = Format::scales(block, column)[lane];
      out[d] = codes[2 * lane] * scale;
      if (d + 1 < matrix.inputs) out[d + 1] = codes[2 * lane + 1] * scale;
    }
  });
}

// Activations quantized to int16. For float32 accuracy, a second part holds the rounding residual.
class QuantizedRows {
  static constexpr int kPanelVectors = kPanel / kLanes;
  static constexpr int kRows = std::min(6, kAccumulators / kPanelVectors);
  static constexpr float kLargest = 32767, kResidualScale = 0x1p-15f;
  // A strip of rows stays in the L1 cache for this much depth, and four panels in the L2.
  static constexpr Index kRunGroups = 64, kPrefetchDistance = 512;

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
  QuantizedRows(Index rows, Index depth, Index parts)
      : rows_(rows),
        depth_(depth),
        stride_(round_up(depth, 64) + 32),
        parts_(parts),
        data_(parts * rows * stride_),
        scales_(rows) {}

  template <class Operand>
  void set(Index row, const Operand* x) const {
    Vec largest = splat(1e-30f), nan_carrier{};
    for (Index i = 0; i < depth_; i += kLanes) {
      largest = max(largest, max(load(x + i), -load(x + i)));
      nan_carrier += load(x + i) * 0;  // a NaN must reach the output, and no integer can carry it
    }
    const float peak = max_lanes(largest), inverse = kLargest / peak;
    *scales_.at(row) = peak / kLargest + sum_lanes(nan_carrier);
    for (Index i = 0; i < depth_; i += kLanes) {
      const Vec scaled = load(x + i) * inverse;
      write_lanes(data_.at(row * stride_ + i), to_integers(scaled), kLanes);
      if (parts_ == 1) continue;
      const Shorts residual = to_integers((scaled - nearest(scaled)) / kResidualScale);
      write_lanes(data_.at((rows_ + row) * stride_ + i), residual, kLanes);
    }
  }

  // c[rows, 16 * panels] = these rows from `first` on, times the matrix's outputs from `output` on.
  void multiply(const Matrix& matrix, Index first, Index rows, Index output, Index panels, float* c,
                Index c_stride) const {
    for (Index r = 0; r < rows; ++r) std::fill_n(c + r * c_stride, panels * kPanel, 0.0f);
    const Index groups = depth_ / kGroup, run = ceil_div(groups, ceil_div(groups, kRunGroups));
    with_format(matrix.quant_type, [&]<QuantType kQuantType>(BlockFormat<kQuantType>) {
      for (Index group = 0; group < groups; group += run) {
        for (Index part = 0; part < parts_; ++part) {
          for (Index r = 0; r < rows; r += kRows) {
            with_rows<kQuantType, kRows>(
                {data_.at((part * rows_ + first + r) * stride_ + group * kGroup), stride_,
                 matrix.block_of(output, group), groups * block_bytes(kQuantType),
                 std::min(run, groups - group), part ? kResidualScale : 1, c + r * c_stride,
                 c_stride},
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
    using Format = BlockFormat<kQuantType>;
    const Index a_stride = work.a_stride, panel_stride = work.panel_stride,
                c_stride = work.c_stride;
    const std::int16_t* a = work.a;
    const std::uint8_t* block = work.blocks + panel * panel_stride;
    float* const c = work.c + panel * kPanel;
    const auto block_of = [&](int v) { return block + v / kPanelVectors * panel_stride; };

    for (Index group = 0; group < work.groups; ++group, block += block_bytes(kQuantType)) {
      Ints sums[kTileRows][kVectors] = {};
#pragma GCC unroll 1
      for (int w = 0; w < Format::kWords; ++w, a += 2 * Format::kFields) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; v += kPanelVectors)
          prefetch(block_of(v) + w * 64, kPrefetchDistance);
        // Keep the shorter side's operands in registers, and stream the other side.
        constexpr int kHeld = kVectors > kTileRows ? 1 : kVectors;
#pragma GCC unroll 16
        for (int first = 0; first < kVectors; first += kHeld) {
#pragma GCC unroll 4
          for (int j = 0; j < Format::kFields; ++j) {
            // Reading the words again is cheaper than the registers to keep them.
            if (kHeld > 1) asm volatile("" ::: "memory");
            Pairs codes[kHeld];
#pragma GCC unroll 4
            for (int v = first; v < first + kHeld; ++v) {
              const auto* words = block_of(v) + (w * kPanel + v % kPanelVectors * kLanes) * 4;
              codes[v - first] = Format::field(read_lanes<Pairs>(words), j);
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
        const Vec scale = Format::scales(block_of(v), v % kPanelVectors * kLanes) * work.gain;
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
