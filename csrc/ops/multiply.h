// The GEMM microkernel behind attention and every projection: row-major A times panel-packed B.
// "Depth" is the reduction dimension, K.
//
// Lanes run across outputs, and each output adds its terms in order of depth. So a row's result is
// the same whether it comes alone or among many, and however the depth is cut into runs.

// A range of depth that is contiguous in each panel. Prefetching starts `prefetch_distance`
// elements ahead, and moves `prefetch_step` for each step of depth: by default, as fast as the
// product.
template <class T>
struct Run {
  const T* panels;
  Index depth, prefetch_distance, prefetch_step = kPair<T> * kPanel;
};

// c[rows, 16 * panels] = a[rows, depth] * b, added to c if `accumulate`.
template <class Operand, class T>
struct Product {
  const Operand* a;
  Index a_stride, rows;
  std::span<const Run<T>> b;
  Index panel_stride, panels;
  float* c;
  Index c_stride;
  bool accumulate = false;
};

// One step of depth for a vector of outputs. By default both sides are widened to float32, and a
// bfloat16 pair is two parts.
template <class T>
struct Dot {
  using Operand = float;
  static constexpr int kParts = kPair<T>;
  SASH_INLINE static Vec left(const float* a) { return splat(*a); }
  SASH_INLINE static Vec right(const T* b, int part) {
    if constexpr (kParts == 1) {
      return load(b);
    } else {
      const Bits pairs = read_lanes<Bits>(b);
      return Vec(part == 0 ? pairs << 16 : pairs & 0xffff0000);
    }
  }
  SASH_INLINE static Vec add(Vec sum, Vec a, Vec b) { return fma(a, b, sum); }
};

// The register-tiled GEMM. Make one per task: the AMX specialisation configures tiles when built.
template <class T>
class Multiplier {
 public:
  using Operand = typename Dot<T>::Operand;
  // The most rows in a product. `a` and `c` must have room for this many, whatever `rows` is.
  static constexpr Index kRows = kStripRows;
  // Every run's depth is a multiple of this.
  static constexpr Index kDepthStep = kPair<T>;

  void operator()(const Product<Operand, T>& product) const { with_rows<kRows>(product); }

 private:
  template <int kTileRows>
  SASH_INLINE static void with_rows(const Product<Operand, T>& product) {
    if constexpr (kTileRows > 1) {
      if (product.rows < kTileRows) return with_rows<kTileRows - 1>(product);
    }
    from_panel<kTileRows, std::min(4, kAccumulators / kPanelVectors / kTileRows)>(product, 0);
  }

  template <int kTileRows, int kPanels>
  SASH_INLINE static void from_panel(const Product<Operand, T>& product, Index panel) {
    for (; panel + kPanels <= product.panels; panel += kPanels) {
      tile<kTileRows, kPanels * kPanelVectors>(product, panel);
    }
    if constexpr (kPanels > 1) from_panel<kTileRows, kPanels - 1>(product, panel);
  }

  template <int kTileRows, int kVectors>
  [[gnu::noinline]] static void tile(const Product<Operand, T>& product, Index panel) {
    constexpr int kSums = kTileRows * kVectors;
    // The inner index runs over the shorter side, whose operands stay in registers.
    constexpr bool kWide = kVectors > kTileRows;
    const auto row_of = [](int i) { return kWide ? i % kTileRows : i / kVectors; };
    const auto vector_of = [](int i) { return kWide ? i / kTileRows : i % kVectors; };
    const Index a_stride = product.a_stride, c_stride = product.c_stride;
    const Index panel_stride = product.panel_stride;
    const Operand* a = product.a;
    float* const c = product.c + panel * kPanel;

    Vec sums[kSums];
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) {
      sums[i] = product.accumulate ? load(c + row_of(i) * c_stride + vector_of(i) * kLanes) : Vec{};
    }
    for (const auto [panels, depth, prefetch_distance, prefetch_step] : product.b) {
      const T* b = panels + panel * panel_stride;
      std::uintptr_t ahead = address_of(b, prefetch_distance);
      for (const Operand* end = a + depth; a != end; a += kPair<T>, b += kPair<T> * kPanel) {
#pragma GCC unroll 4
        for (int p = 0; p < kVectors / kPanelVectors; ++p)
          __builtin_prefetch(reinterpret_cast<void*>(ahead + p * panel_stride * sizeof(T)));
        ahead += prefetch_step * sizeof(T);
#pragma GCC unroll 2
        for (int part = 0; part < Dot<T>::kParts; ++part) {
#pragma GCC unroll 24
          for (int i = 0; i < kSums; ++i) {
            const int column = vector_of(i) * kLanes;
            const T* right = b + column / kPanel * panel_stride + column % kPanel * kPair<T>;
            sums[i] = Dot<T>::add(sums[i], Dot<T>::left(a + row_of(i) * a_stride + part),
                                  Dot<T>::right(right, part));
          }
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i)
      store(c + row_of(i) * c_stride + vector_of(i) * kLanes, sums[i]);
  }
};
