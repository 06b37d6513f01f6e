// Moves weights, keys and values into panels, and embeddings out of them.

template <class T>
void write_column(T* panel, Index column, const T* from, Index depth) {
  const Index whole = round_down(depth, kPair<T>);
  for (Index d = 0; d < whole; d += kPair<T>) {
    std::memcpy(panel + d * kPanel + column * kPair<T>, from + d, sizeof(T) * kPair<T>);
  }
  if (whole < depth) panel[panel_offset<T>(whole, column)] = from[whole];
}

template <class T>
void convert_from(DType dtype, const void* from, T* to, Index size) {
  if (dtype == DType::kFloat32) return convert(static_cast<const float*>(from), to, size);
  if (dtype == DType::kBFloat16) return convert(static_cast<const BFloat16*>(from), to, size);
  convert(static_cast<const Float16*>(from), to, size);
}

// Calls body.operator()<T>() with the element type of a format that is not quantized.
template <class Body>
void with_element(Format format, const Body& body) {
  if (format == Format::kFloat32) return body.template operator()<float>();
  if (format == Format::kBFloat16) return body.template operator()<BFloat16>();
  body.template operator()<Float16>();
}

constexpr Index kRowsPerTask = 4 * kPanel;

// Calls put(output, row) with each row as T.
template <class T, class Put>
void for_slab_rows(const Threads& threads, const Matrix& matrix, Slab slab, const Put& put) {
  const Scratch<T> converted(threads.count * matrix.inputs);
  parallel_for(threads, ceil_div(slab.rows, kRowsPerTask), [&](Index task, int worker) {
    for (Index i = task * kRowsPerTask; i < std::min(slab.rows, (task + 1) * kRowsPerTask); ++i) {
      const void* row = slab.data + i * slab.row_bytes;
      if (slab.dtype != kDType<T>) {
        convert_from(*slab.dtype, row, converted.at(worker * matrix.inputs), matrix.inputs);
        row = converted.at(worker * matrix.inputs);
      }
      put(slab.first_output + i, static_cast<const T*>(row));
    }
  });
}

// Padding is never written, so the matrix's storage must start zeroed.
template <class T>
void pack_rows(const Threads& threads, const Matrix& matrix, Slab slab) {
  if (!slab.dtype) {
    parallel_for(threads, ceil_div(slab.rows, kRowsPerTask), [&](Index task, int) {
      const Index first = task * kRowsPerTask, rows = std::min(kRowsPerTask, slab.rows - first);
      repack_rows(matrix, {slab.data + first * slab.row_bytes,
                           {},
                           slab.first_output + first,
                           rows,
                           slab.row_bytes});
    });
  } else if (is_quantized(matrix.format)) {
    for_slab_rows<T>(threads, matrix, slab,
                     [&](Index output, const T* row) { quantize_row(matrix, output, row); });
  } else {
    with_element(matrix.format, [&]<class Element> {
      for_slab_rows<Element>(threads, matrix, slab, [&](Index output, const Element* row) {
        write_column(matrix.panel_of<Element>(output), output % kPanel, row, matrix.inputs);
      });
    });
  }
}

inline void unpack_rows(const Threads& threads, const Matrix& matrix,
                        const std::vector<Index>& tokens, Rows out) {
  const Scratch<float> columns(threads.count * matrix.inputs);
  parallel_for(threads, out.count, [&](Index row, int worker) {
    if (is_quantized(matrix.format))
      return matrix.product->dequantize_row(matrix, tokens[row], out[row]);
    with_element(matrix.format, [&]<class T> {
      T* const column = reinterpret_cast<T*>(columns.at(worker * matrix.inputs));
      const T* panel = matrix.panel_of<T>(tokens[row]);
      for (Index d = 0; d < matrix.inputs; ++d)
        column[d] = panel[panel_offset<T>(d, tokens[row] % kPanel)];
      convert(column, out[row], matrix.inputs);
    });
  });
}

// Symmetric int8 quantization. Returns the scale, which is NaN if any input is not finite.
inline float quantize_head(const float* x, Index size, std::int8_t* codes) {
  float abs_max = 0, nan_carrier = 0;
  for (Index i = 0; i < size; ++i)
    abs_max = std::max(abs_max, std::abs(x[i])), nan_carrier += x[i] * 0;
  const float scale = std::max(abs_max, 1e-30f) / 127;
  for (Index i = 0; i < size; i += kLanes) {
    const Shorts rounded = to_integers(load(x + i) / scale);
    for (Index lane = 0; lane < kLanes; ++lane)
      codes[i + lane] = static_cast<std::int8_t>(rounded[lane]);
  }
  return scale + nan_carrier;
}

// Writes each row of the batch to its slot. fill(row, head, key, value) supplies a head as T, or
// for int8 as floats.
template <class T, class Fill>
void write_pages(const Threads& threads, const Pages& pages, const Batch& batch, const Fill& fill) {
  // One task per page and head: neighbouring positions share cache lines, so finer tasks would
  // cause false sharing.
  struct Piece {
    const Span* span;
    Index begin, end;
  };
  std::vector<Piece> pieces;
  for (const Span& span : batch.spans) {
    for (Index at = span.position; at < span.end(); at = pieces.back().end) {
      pieces.push_back({&span, at, std::min(span.end(), round_up(at + 1, kPage))});
    }
  }
  parallel_for(threads, std::ssize(pieces) * pages.heads, [&](Index task, int) {
    const auto [span, begin, end] = pieces[task / pages.heads];
    const Index head = task % pages.heads, page = span->page_of(begin), size = pages.padded_size;
    T *const keys = pages.keys<T>(page, head), *const values = pages.values<T>(page, head);
    alignas(64) T key[kMaxHeadSize], value[kMaxHeadSize];
    std::fill(key + pages.head_size, key + size, T{});
    std::fill(value + pages.head_size, value + size, T{});
    for (Index at = begin; at < end; ++at) {
      const Index row = span->first_row + at - span->position, slot = at % kPage;
      if constexpr (std::is_same_v<T, std::int8_t>) {
        alignas(64) float unquantized[2][kMaxHeadSize];
        for (float* x : unquantized) std::fill(x + pages.head_size, x + size, 0.0f);
        fill(row, head, unquantized[0], unquantized[1]);
        pages.scales_of(keys)[slot] = quantize_head(unquantized[0], size, key);
        pages.scales_of(values)[slot] = quantize_head(unquantized[1], size, value);
      } else {
        fill(row, head, key, value);
      }
      write_column(keys + round_down(slot, kPanel) * size, slot % kPanel, key, size);
      for (Index feature = 0; feature < size; feature += kPanel) {
        T* to = values + feature * kPage + panel_offset<T>(slot, 0);
        for (Index i = 0; i < kPanel; ++i) to[i * kPair<T>] = value[feature + i];
      }
    }
  });
}
