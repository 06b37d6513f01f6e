// Moves weights, keys and values into panels, and embeddings out of them.

template <class T>
void write_column(T* panel, Index column, const T* from, Index depth) {
  const Index whole = round_down(depth, kPair<T>);
  for (Index d = 0; d < whole; d += kPair<T>) {
    std::memcpy(panel + d * kPanel + column * kPair<T>, from + d, sizeof(T) * kPair<T>);
  }
  if (whole < depth) panel[panel_offset<T>(whole, column)] = from[whole];
}

// The matrix's storage starts as zeros, which its padding keeps.
template <class T>
void pack_rows(int threads, const Matrix& matrix, Index first_output, const T* rows, Index count) {
  parallel_for(threads, ceil_div(count, 4 * kPanel), [&](Index task, int) {
    for (Index i = task * 4 * kPanel; i < std::min(count, (task + 1) * 4 * kPanel); ++i) {
      const Index output = first_output + i;
      write_column(matrix.panel_of<T>(output), output % kPanel, rows + i * matrix.inputs,
                   matrix.inputs);
    }
  });
}

template <class T>
void unpack_rows(const Matrix& matrix, const std::vector<Index>& tokens, Rows out) {
  const Scratch<T> column(matrix.inputs);
  for (Index row = 0; row < out.count; ++row) {
    const T* panel = matrix.panel_of<T>(tokens[row]);
    for (Index d = 0; d < matrix.inputs; ++d) {
      *column.at(d) = panel[panel_offset<T>(d, tokens[row] % kPanel)];
    }
    convert(column.at(0), out[row], matrix.inputs);
  }
}

// Writes each row of the batch to its slot. fill(row, head, key, value) supplies a head as T.
template <class T, class Fill>
void write_pages(int threads, const Pages& pages, const Batch& batch, const Fill& fill) {
  // A task has a head of a page to itself, since neighbouring positions share cache lines.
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
      fill(span->first_row + at - span->position, head, key, value);
      const Index slot = at % kPage;
      write_column(keys + round_down(slot, kPanel) * size, slot % kPanel, key, size);
      for (Index feature = 0; feature < size; feature += kPanel) {
        T* to = values + feature * kPage + panel_offset<T>(slot, 0);
        for (Index i = 0; i < kPanel; ++i) to[i * kPair<T>] = value[feature + i];
      }
    }
  });
}
