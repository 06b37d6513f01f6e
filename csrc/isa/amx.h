// bfloat16 products on AMX. A tile is 16 rows of 64 bytes: 16 x 32 of the left side, 32 steps of
// depth of a panel, or 16 x 16 sums. Tiles 0 to 3 hold sums, 4 and 5 the left, 6 and 7 the right.
//
// Tiles always have 16 rows. An output row depends only on its input row, so garbage in the padding
// rows is harmless.

template <>
class Multiplier<BFloat16> {
  static constexpr Index kTileRows = 16, kRowBytes = 64;

 public:
  using Operand = BFloat16;
  static constexpr Index kRows = 2 * kTileRows;
  static constexpr Index kDepthStep = 32;

  // Configures the tiles on each use: torch shares these threads and may reconfigure them.
  Multiplier() {
    struct alignas(64) Configuration {
      std::uint8_t palette = 1, reserved[15] = {};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kConfiguration;
    configure_tiles(&kConfiguration);
  }
  Multiplier(const Multiplier&) = delete;
  ~Multiplier() { release_tiles(); }

  void operator()(const Product<Operand, BFloat16>& product) const {
    if (product.rows > kTileRows) return from_panel<2, 2>(product, 0);
    from_panel<1, 4>(product, 0);
  }

 private:
  // Calls body.operator()<i>() for each i below kCount; a tile's number must be a constant.
  template <int kCount, class Body>
  SASH_INLINE static void unroll(const Body& body) {
    if constexpr (kCount > 1) unroll<kCount - 1>(body);
    body.template operator()<kCount - 1>();
  }

  template <int kHeight, int kPanels>
  static void from_panel(const Product<Operand, BFloat16>& product, Index panel) {
    for (; panel + kPanels <= product.panels; panel += kPanels) {
      block<kHeight, kPanels>(product, panel);
    }
    if constexpr (kPanels > 1) from_panel<kHeight, kPanels / 2>(product, panel);
  }

  template <int kHeight, int kPanels>
  static void block(const Product<Operand, BFloat16>& product, Index panel) {
    const Index a_stride = product.a_stride, c_stride = product.c_stride;
    const Index panel_stride = product.panel_stride;
    const auto sums = [&](int tile) {
      return product.c + tile % kHeight * kTileRows * c_stride + (panel + tile / kHeight) * kPanel;
    };
    unroll<kHeight * kPanels>([&]<int kTile>() {
      if (!product.accumulate) return zero_tile<kTile>();
      load_tile<kTile>(sums(kTile), c_stride * sizeof(float));
    });
    const Operand* a = product.a;
    for (const auto [panels, depth, prefetch_distance, _] : product.b) {
      const BFloat16* b = panels + panel * panel_stride;
      for (const Operand* end = a + depth; a != end; a += kDepthStep, b += kDepthStep * kPanel) {
        unroll<kHeight>([&]<int kRow>() {
          load_tile<4 + kRow>(a + kRow * kTileRows * a_stride, a_stride * sizeof(Operand));
        });
        unroll<kPanels>([&]<int kColumn>() {
          const BFloat16* right = b + kColumn * panel_stride;
          for (Index line = 0; line < kTileRows; ++line)
            prefetch(right + line * kDepthStep, prefetch_distance);
          load_tile<6 + kColumn % 2>(right, kRowBytes);
          unroll<kHeight>([&]<int kRow>() {
            multiply_tiles<kColumn * kHeight + kRow, 4 + kRow, 6 + kColumn % 2>();
          });
        });
      }
    }
    unroll<kHeight * kPanels>(
        [&]<int kTile>() { store_tile<kTile>(sums(kTile), c_stride * sizeof(float)); });
  }
};
