// Rows times weight matrices, with the norms that go before and after.

// `out` may be `x`.
template <class Out>
void normalize(const Norm& norm, const float* x, Out* out, Index width) {
  if (norm.gain.empty()) return convert(x, out, width);
  const float count = static_cast<float>(width);
  Vec sum{}, squares{};
  if (norm.centered) for_vectors(width, [&](Index i, auto n) { sum += load(x + i, n); });
  const float mean = sum_lanes(sum) / count;
  for_vectors(width, [&](Index i, auto n) {
    const Vec deviation = first_lanes(load(x + i, n) - mean, n, 0);
    squares = fma(deviation, deviation, squares);
  });
  const float inverse = 1 / std::sqrt(sum_lanes(squares) / count + norm.epsilon);
  const float *gain = norm.gain.data(), *bias = norm.bias.empty() ? nullptr : norm.bias.data();
  for_vectors(width, [&](Index i, auto n) {
    const Vec y = (load(x + i, n) - mean) * inverse * load(gain + i, n);
    store(out + i, bias ? y + load(bias + i, n) : y, n);
  });
}

template <class Body>
void for_rows(const Threads& threads, Index rows, const Body& body) {
  constexpr Index kRowsPerTask = 16;
  parallel_for(threads, ceil_div(rows, kRowsPerTask), [&](Index task, int) {
    const Index end = std::min(rows, (task + 1) * kRowsPerTask);
    for (Index row = task * kRowsPerTask; row < end; ++row) body(row);
  });
}

// The left-hand side of a projection, in the type and with the padding that the multiplier reads.
template <class T>
class Inputs {
 public:
  using Operand = typename Multiplier<T>::Operand;

  // Allocates the rows and zeroes their padding. The caller fills them.
  Inputs(Index rows, const Matrix& matrix)
      : rows(rows),
        stride(round_up(matrix.depth, 64) + 32),  // padded to avoid cache-set conflicts
        data_(round_up(rows, Multiplier<T>::kRows) * stride) {
    for (Index row = 0; row < rows; ++row) {
      std::fill((*this)[row] + matrix.inputs, (*this)[row] + matrix.depth, Operand{});
    }
  }

  Inputs(const Threads& threads, Rows x, const Norm& norm, const Matrix& matrix)
      : Inputs(x.count, matrix) {
    for_rows(threads, rows, [&](Index row) { normalize(norm, x[row], (*this)[row], x.width); });
  }

  Operand* operator[](Index row) const { return data_.at(row * stride); }

  const Index rows, stride;

 private:
  Scratch<Operand> data_;
};

// Multiplies by one matrix, or by two of one shape, and hands each vector of outputs to
// emit(row, output, count, first, second) while it is still in the cache.
template <class T, class Emit>
void project(const Threads& threads, const Inputs<T>& inputs, const Matrix& first,
             const Matrix* second, const Emit& emit) {
  constexpr Index kStrip = Multiplier<T>::kRows, kMaxRows = 576, kMaxWidth = 4 * kPanel;
  // A task's weights are read once for each strip; 256 KB of them stay in the L2 cache.
  constexpr Index kMaxDepth = 256 * 1024 / kMaxWidth / sizeof(T);
  // The hardware prefetcher follows these long streams, so a larger distance is only slower.
  constexpr Index kPrefetchDistance = 256 / sizeof(T);
  struct alignas(64) Sums {
    float of[2][kMaxRows][kMaxWidth];
  };

  const Index row_blocks = ceil_div(inputs.rows, kMaxRows);
  const Index height = round_up(ceil_div(inputs.rows, row_blocks), kStrip);
  Index width = kMaxWidth;
  while (width > kPanel && row_blocks * ceil_div(first.outputs, width) < threads.count) {
    width /= 2;
  }
  const Index column_blocks = ceil_div(first.outputs, width);
  const Index run_depth = round_up(ceil_div(first.depth, ceil_div(first.depth, kMaxDepth)), 32);
  const Matrix* const matrices[] = {&first, second};
  const Scratch<Sums> workspaces(threads.count);
  std::optional<QuantizedRows> quantized;
  if (first.quant_type != QuantType::kPlain) {
    quantized.emplace(inputs.rows, first.depth, std::is_same_v<T, float> ? 2 : 1);
    for_rows(threads, inputs.rows, [&](Index row) { quantized->set(row, inputs[row]); });
  }

  parallel_for(threads, row_blocks * column_blocks, [&](Index task, int worker) {
    const Index first_row = task / column_blocks * height, output = task % column_blocks * width;
    const Index rows = std::min(height, inputs.rows - first_row);
    const Index columns = std::min(width, first.outputs - output);
    auto& sums = workspaces.at(worker)->of;
    const Multiplier<T> multiply;
    for (int m = 0; m < 2 && matrices[m]; ++m) {
      const Matrix& matrix = *matrices[m];
      if (quantized) {
        quantized->multiply(matrix, first_row, rows, output, ceil_div(columns, kPanel), sums[m][0],
                            kMaxWidth);
      }
      for (Index d = 0; !quantized && d < matrix.depth; d += run_depth) {
        const Run<T> run{matrix.panel_of<T>(output) + d * kPanel,
                         std::min(run_depth, matrix.depth - d), kPrefetchDistance};
        for (Index r = 0; r < rows; r += kStrip) {
          multiply({inputs[first_row + r] + d,
                    inputs.stride,
                    std::min(kStrip, rows - r),
                    {&run, 1},
                    kPanel * matrix.depth,
                    ceil_div(columns, kPanel),
                    sums[m][r],
                    kMaxWidth,
                    d > 0});
        }
      }
      if (matrix.bias.empty()) continue;
      for (Index r = 0; r < rows; ++r) {
        for (Index i = 0; i < columns; ++i) sums[m][r][i] += matrix.bias[output + i];
      }
    }
    for (Index r = 0; r < rows; ++r) {
      for_vectors(columns, [&](Index i, auto n) {
        emit(first_row + r, output + i, n, load(sums[0][r] + i),
             second ? load(sums[1][r] + i) : Vec{});
      });
    }
  });
}

template <class T>
void project_into(const Threads& threads, const Inputs<T>& inputs, const Matrix& matrix, Rows out) {
  project(threads, inputs, matrix, nullptr,
          [=](Index row, Index i, auto n, Vec y, Vec) { store(out[row] + i, y, n); });
}
