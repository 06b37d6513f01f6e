// Rows times weight matrices, with the norms that go before and after.

constexpr Index kMaxWidth = 4 * kPanel;  // of a task's outputs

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
  Inputs(Index rows, Index width)
      : rows(rows),
        stride(round_up(width, 64) + 32),  // padded to avoid cache-set conflicts
        data_(round_up(rows, Multiplier<T>::kRows) * stride) {
    for (Index row = 0; row < rows; ++row) {
      std::fill((*this)[row] + width, (*this)[row] + round_up(width, kGroup), Operand{});
    }
  }

  Inputs(const Threads& threads, Rows x, const Norm& norm) : Inputs(x.count, x.width) {
    for_rows(threads, rows, [&](Index row) { normalize(norm, x[row], (*this)[row], x.width); });
  }

  Operand* operator[](Index row) const { return data_.at(row * stride); }

  const Index rows, stride;

 private:
  Scratch<Operand> data_;
};

template <class T>
void multiply_plain(const Inputs<T>& inputs, const Matrix& matrix, const OutputBlock& out) {
  constexpr Index kStrip = Multiplier<T>::kRows;
  // A task's weights are read once for each strip; 256 KB of them stay in the L2 cache.
  constexpr Index kMaxDepth = 256 * 1024 / kMaxWidth / sizeof(T);
  // The hardware prefetcher follows these long streams, so a larger distance is only slower.
  constexpr Index kPrefetchDistance = 256 / sizeof(T);
  const Index run_depth = round_up(ceil_div(matrix.depth, ceil_div(matrix.depth, kMaxDepth)), 32);
  const Multiplier<T> multiply;
  for (Index d = 0; d < matrix.depth; d += run_depth) {
    const Run<T> run{matrix.panel_of<T>(out.first_output) + d * kPanel,
                     std::min(run_depth, matrix.depth - d), kPrefetchDistance};
    for (Index r = 0; r < out.rows; r += kStrip) {
      multiply({inputs[out.first_row + r] + d,
                inputs.stride,
                std::min(kStrip, out.rows - r),
                {&run, 1},
                kPanel * matrix.depth,
                out.panels,
                out.c + r * out.c_stride,
                out.c_stride,
                d > 0});
    }
  }
}

// The inputs in the form that one format multiplies: as they are, quantized, or in another type.
template <class T>
class Operands {
 public:
  Operands(const Threads& threads, const Inputs<T>& inputs, const Matrix& matrix) : same_(inputs) {
    if (is_quantized(matrix.format)) {
      quantized_.emplace(inputs.rows, matrix);
      for_rows(threads, inputs.rows, [&](Index row) { quantized_->set(row, inputs[row], matrix); });
      return;
    }
    with_element(matrix.format, [&]<class Element> {
      if constexpr (!std::is_same_v<Element, T>) {
        auto& copy = std::get<Converted<Element>>(converted_).emplace(inputs.rows, matrix.inputs);
        for_rows(threads, inputs.rows,
                 [&](Index row) { convert(inputs[row], copy[row], matrix.inputs); });
      }
    });
  }

  // Includes the bias.
  void multiply(const Matrix& matrix, const OutputBlock& out) const {
    if (quantized_) {
      quantized_->multiply(matrix, out);
    } else {
      with_element(matrix.format, [&]<class Element> {
        if constexpr (std::is_same_v<Element, T>) {
          multiply_plain(same_, matrix, out);
        } else {
          multiply_plain(*std::get<Converted<Element>>(converted_), matrix, out);
        }
      });
    }
    if (matrix.bias.empty()) return;
    const Index columns = std::min(out.panels * kPanel, matrix.outputs - out.first_output);
    for (Index r = 0; r < out.rows; ++r) {
      for (Index i = 0; i < columns; ++i)
        out.c[r * out.c_stride + i] += matrix.bias[out.first_output + i];
    }
  }

 private:
  template <class Element>
  using Converted = std::optional<Inputs<Element>>;

  const Inputs<T>& same_;
  std::optional<QuantizedRows> quantized_;
  std::tuple<Converted<float>, Converted<BFloat16>, Converted<Float16>> converted_;
};

// Multiplies by one matrix, or by two of one shape, and hands each vector of outputs to
// emit(row, output, count, first, second) while it is still in the cache.
template <class T, class Emit>
void project(const Threads& threads, const Inputs<T>& inputs, const Matrix& first,
             const Matrix* second, const Emit& emit) {
  // A task starts at a row where every format's strip does.
  constexpr Index kStrip = std::lcm(Multiplier<BFloat16>::kRows, kStripRows), kMaxRows = 576;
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
  const Scratch<Sums> workspaces(threads.count);
  const Operands<T> operands(threads, inputs, first);
  std::optional<Operands<T>> other_operands;
  if (second && (second->format != first.format || second->byte_inputs != first.byte_inputs)) {
    other_operands.emplace(threads, inputs, *second);
  }

  parallel_for(threads, row_blocks * column_blocks, [&](Index task, int worker) {
    const Index first_row = task / column_blocks * height, output = task % column_blocks * width;
    const Index rows = std::min(height, inputs.rows - first_row);
    const Index columns = std::min(width, first.outputs - output);
    auto& sums = workspaces.at(worker)->of;
    const auto block = [&](int m) {
      return OutputBlock{first_row, rows, output, ceil_div(columns, kPanel), sums[m][0], kMaxWidth};
    };
    operands.multiply(first, block(0));
    if (second) (other_operands ? *other_operands : operands).multiply(*second, block(1));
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
