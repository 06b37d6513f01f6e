// Rows times weight matrices, with the norms that go before and after.

// Of the sums that a task holds at once. The rows are whole strips of every multiplier.
constexpr Index kMaxRows = 576, kMaxWidth = 4 * kPanel;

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

// `out` may be `x`. A NaN stays one.
template <class Element>
void clamp(Range range, const Element* x, Element* out, Index width) {
  for_vectors(width, [&](Index i, auto n) {
    const Vec y = load(x + i, n);
    store(out + i, y < range.low ? splat(range.low) : y > range.high ? splat(range.high) : y, n);
  });
}

template <class Body>
void for_rows(const Threads& threads, Index rows, const Body& body) {
  // A row is about a microsecond, and so is calling on another thread.
  const Index step = std::clamp<Index>(rows / (4 * threads.count), 4, 16);
  parallel_for(threads, ceil_div(rows, step), [&](Index task, int) {
    for (Index row = task * step; row < std::min(rows, (task + 1) * step); ++row) body(row);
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
        data_((rows + Multiplier<T>::kRows) * stride) {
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
  // The hardware prefetcher follows these long streams as long as they are read at full speed.
  // With more rows, memory must keep streaming while they are multiplied.
  const bool far = out.rows > 2 && out.rows < 48 && gains_from_far_prefetch();
  const Index prefetch_distance = (far ? 4096 : 256) / sizeof(T);
  const Index run_depth = round_up(ceil_div(matrix.depth, ceil_div(matrix.depth, kMaxDepth)), 32);
  const Multiplier<T> multiply;
  for (Index d = 0; d < matrix.depth; d += run_depth) {
    const Run<T> run{matrix.panel_of<T>(out.first_output) + d * kPanel,
                     std::min(run_depth, matrix.depth - d), prefetch_distance};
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
  // The caller must `set` every column.
  Operands(const Inputs<T>& inputs, const Matrix& like) : same_(inputs), like_(like) {
    if (like.input_clamp) clamped_.emplace(inputs.rows, like.inputs);
    if (is_quantized(like.format)) {
      quantized_ = like.product->rows(inputs.rows, like);
    } else {
      with_other_type([&]<class Element> {
        std::get<Converted<Element>>(converted_).emplace(inputs.rows, like.inputs);
      });
    }
  }

  Operands(const Threads& threads, const Inputs<T>& inputs, const Matrix& like)
      : Operands(inputs, like) {
    const auto set_rows = [&] {
      for_rows(threads, inputs.rows, [&](Index row) { set(row, 0, like.inputs); });
    };
    quantized_ || clamped_ ? set_rows() : with_other_type([&]<class> { set_rows(); });
  }

  // Takes those columns from the inputs. They start at a whole group.
  void set(Index row, Index first, Index count) const {
    auto* const from = source()[row] + first;
    if (clamped_) clamp(*like_.input_clamp, same_[row] + first, from, count);
    if (quantized_) return quantized_->set(row, first, count, from);
    with_other_type([&]<class Element> {
      convert(from, (*std::get<Converted<Element>>(converted_))[row] + first, count);
    });
  }

  bool suit(const Matrix& matrix) const { return same_format(like_, matrix); }
  const Inputs<T>& inputs() const { return same_; }

  // Includes the bias and the clamp.
  void multiply(const Matrix& matrix, const OutputBlock& out) const {
    if (quantized_) {
      quantized_->multiply(matrix, out);
    } else {
      with_element(matrix.format, [&]<class Element> {
        if constexpr (std::is_same_v<Element, T>) {
          multiply_plain(source(), matrix, out);
        } else {
          multiply_plain(*std::get<Converted<Element>>(converted_), matrix, out);
        }
      });
    }
    if (matrix.bias.empty() && !matrix.output_clamp) return;
    const Index columns = std::min(out.panels * kPanel, matrix.outputs - out.first_output);
    for (Index r = 0; r < out.rows; ++r) {
      float* const sums = out.c + r * out.c_stride;
      if (matrix.output_clamp) clamp(*matrix.output_clamp, sums, sums, columns);
      if (matrix.bias.empty()) continue;
      for (Index i = 0; i < columns; ++i) sums[i] += matrix.bias[out.first_output + i];
    }
  }

 private:
  template <class Element>
  using Converted = std::optional<Inputs<Element>>;

  const Inputs<T>& source() const { return clamped_ ? *clamped_ : same_; }

  void with_other_type(const auto& body) const {
    with_element(like_.format, [&]<class Element> {
      if constexpr (!std::is_same_v<Element, T>) body.template operator()<Element>();
    });
  }

  const Inputs<T>& same_;
  const Matrix& like_;
  std::optional<Inputs<T>> clamped_;
  std::unique_ptr<QuantizedRows> quantized_;
  std::tuple<Converted<float>, Converted<BFloat16>, Converted<Float16>> converted_;
};

// Rows of the inputs, and outputs of a matrix.
struct Region {
  Index first_row, rows, first_output, outputs;
};

// Multiplies regions by one matrix, or by two of one shape. Later matrices must have the formats of
// those that it was made for.
template <class T>
class Projector {
 public:
  // A matrix that the operands do not suit gets its own.
  Projector(const Threads& threads, const Operands<T>& operands, const Matrix& first,
            const Matrix* second)
      : workspaces_(threads.count), operands_{&operands, &operands} {
    if (!operands.suit(first)) operands_[0] = &own_[0].emplace(threads, operands.inputs(), first);
    if (!second || operands.suit(*second)) return;
    operands_[1] = operands_[0]->suit(*second)
                       ? operands_[0]
                       : &own_[1].emplace(threads, operands.inputs(), *second);
  }

  // Hands each vector of outputs to emit(row, output, count, first, second) while it is still in
  // the cache. The region has at most kMaxWidth outputs.
  template <class Emit>
  void run(int worker, const Matrix& first, const Matrix* second, Region region,
           const Emit& emit) const {
    auto& sums = workspaces_.at(worker)->of;
    const Index panels = ceil_div(region.outputs, kPanel), end = region.first_row + region.rows;
    for (Index row = region.first_row; row < end; row += kMaxRows) {
      const Index rows = std::min(kMaxRows, end - row);
      const auto block = [&](int m) {
        return OutputBlock{row, rows, region.first_output, panels, sums[m][0], kMaxWidth};
      };
      operands_[0]->multiply(first, block(0));
      if (second) operands_[1]->multiply(*second, block(1));
      for (Index r = 0; r < rows; ++r) {
        for_vectors(region.outputs, [&](Index i, auto n) {
          emit(row + r, region.first_output + i, n, load(sums[0][r] + i),
               second ? load(sums[1][r] + i) : Vec{});
        });
      }
    }
  }

 private:
  struct alignas(64) Sums {
    float of[2][kMaxRows][kMaxWidth];
  };

  const Scratch<Sums> workspaces_;
  std::optional<Operands<T>> own_[2];
  const Operands<T>* operands_[2];
};

// Cuts a product into tasks. No cut changes a bit, since each output's sum stays whole.
class Grid {
  // A task reads its weights from memory, and unpacks them, once for all its rows.
  static constexpr Index kFewestRows = 48;
  static constexpr Index kStrip = std::lcm(Multiplier<BFloat16>::kRows, kStripRows);

 public:
  // With this many equal tasks for each thread, none idles for more than a seventh of the time.
  static constexpr Index kTasksPerThread = 6;

  Grid(Index rows, Index outputs, Index threads, Index narrowest = kPanel)
      : rows_(rows), outputs_(outputs) {
    const Index wanted = threads > 1 ? kTasksPerThread * threads : 1;
    const Index for_balance = std::min(ceil_div(wanted, columns()), rows / kFewestRows);
    height_ = round_up(ceil_div(rows, std::max(ceil_div(rows, kMaxRows), for_balance)), kStrip);
    // Narrow tiles load more for each product. That is free only where memory is the limit.
    while (width_ > narrowest && tasks() < (rows <= kStripRows ? wanted : threads)) width_ /= 2;
  }

  Index tasks() const { return ceil_div(rows_, height_) * columns(); }
  Region operator[](Index task) const {
    const Index row = task / columns() * height_, output = task % columns() * width_;
    return {row, std::min(height_, rows_ - row), output, std::min(width_, outputs_ - output)};
  }

 private:
  Index columns() const { return ceil_div(outputs_, width_); }

  Index rows_, outputs_, height_, width_ = kMaxWidth;
};

// With `next`, each task also converts what it has emitted to the operands of the next product,
// which would otherwise be work for a single thread in decode.
template <class T, class Emit>
void project(const Threads& threads, const Operands<T>& operands, const Matrix& first,
             const Matrix* second, const Emit& emit, const Operands<T>* next = nullptr) {
  const Projector<T> projector(threads, operands, first, second);
  const Grid grid(operands.inputs().rows, first.outputs, threads.count, next ? kGroup : kPanel);
  parallel_for(threads, grid.tasks(), [&](Index task, int worker) {
    const Region region = grid[task];
    projector.run(worker, first, second, region, emit);
    for (Index r = 0; next && r < region.rows; ++r)
      next->set(region.first_row + r, region.first_output, region.outputs);
  });
}

template <class T>
void project_into(const Threads& threads, const Operands<T>& operands, const Matrix& matrix,
                  Rows out) {
  project(threads, operands, matrix, nullptr,
          [=](Index row, Index i, auto n, Vec y, Vec) { store(out[row] + i, y, n); });
}

// Rows, normalised and then converted for matrices like that one.
template <class T>
struct Normalized {
  Normalized(const Threads& threads, Rows x, const Norm& norm, const Matrix& like)
      : inputs(x.count, x.width), operands(inputs, like) {
    for_rows(threads, x.count, [&](Index row) {
      normalize(norm, x[row], inputs[row], x.width);
      operands.set(row, 0, x.width);
    });
  }

  const Inputs<T> inputs;
  const Operands<T> operands;
};
