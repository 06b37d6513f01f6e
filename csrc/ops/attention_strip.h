// Attention for one strip of queries, the rows of one matrix product, over one segment of keys.

// What a strip prefetches while it multiplies a page. With few rows, memory would stand idle for
// most of the arithmetic. So the strips of a block each fetch their share of the same page in the
// thread's next piece of work.
struct Lookahead {
  enum { kWithinPage, kLaterPage, kNextHead } target;
  Index strip, strips;
};

// Key indices are relative to the segment's first position.
template <class T>
class Strip {
  using Operand = typename Multiplier<T>::Operand;
  static constexpr bool kQuantized = std::is_same_v<T, std::int8_t>;
  static constexpr Index kDepthStep = Multiplier<T>::kDepthStep;
  static constexpr Index kKeyStep = std::max(kPanel, kDepthStep);
  // The hardware prefetcher loses the stream at every page, so prefetch far enough to hide latency.
  static constexpr Index kPrefetchDistance = 2048 / sizeof(T);

 public:
  static constexpr Index kRows = Multiplier<T>::kRows;

  struct Buffers {
    float scores[kRows * kSegment];
    Operand weights[kRows * kSegment];
    float values[kRows * kMaxHeadSize];
  };

  // bounds_of(r) gives the keys that row `r` sees.
  template <class BoundsOf>
  Strip(const Pages& pages, const Span& span, Index head, Index segment, Index rows,
        const BoundsOf& bounds_of, Lookahead lookahead)
      : rows(rows),
        pages_(pages),
        span_(span),
        head_(head),
        base_(segment * kSegment),
        lookahead_(lookahead) {
    for (Index r = 0; r < rows; ++r) {
      const Bounds seen = bounds_of(r);
      begins_[r] = std::clamp<Index>(seen.begin - base_, 0, kSegment);
      ends_[r] = std::clamp<Index>(seen.end - base_, 0, kSegment);
    }
    begin_ = round_down(begins_[0], kKeyStep), end_ = round_up(ends_[rows - 1], kKeyStep);
  }

  bool is_empty() const { return begins_[0] >= ends_[rows - 1]; }

  // Fills the scores of the visible keys among `keys`, which are whole pages.
  void score(const Multiplier<T>& multiply, const Operand* queries, Index query_stride, Bounds keys,
             float* scores) const {
    const Index size = pages_.padded_size, end = std::min(end_, keys.end);
    const Index depth = round_up(pages_.head_size, kDepthStep);
    for (Index start = std::max(round_down(begin_, kPage), keys.begin); start < end;
         start += kPage) {
      const Index from = std::max(begin_, start), to = std::min(end, start + kPage);
      const Run<T> run = run_of(keys_at(start) + (from - start) * size, depth, start);
      multiply({queries,
                query_stride,
                rows,
                {&run, 1},
                kPanel * size,
                (to - from) / kPanel,
                scores + from,
                kSegment});
      if constexpr (kQuantized) apply_scales(keys_at(start), scores, start);
    }
  }

  // Turns the scores into weights, and merges the weighted values into each row's totals: into its
  // partial softmax, and into `features`, which are whole panels, of its values.
  void weigh(const Multiplier<T>& multiply, const Softmax& softmax, Buffers& buffers,
             Bounds features, Partial* totals, float* total_values) const {
    // Two loops, so that one row's reduction overlaps the next row's work.
    Partial partials[kRows];
    for (Index r = 0; r < rows; ++r) {
      if (begins_[r] >= ends_[r]) continue;
      partials[r].max = softmax.cap_and_mask(buffers.scores + r * kSegment, begins_[r], ends_[r]);
    }
    for (Index r = 0; r < rows; ++r) {
      Operand* weights = buffers.weights + r * kSegment;
      for (Index i = begin_; i < begins_[r]; i += kLanes) store(weights + i, Vec{});
      for (Index i = round_up(ends_[r], kLanes); i < end_; i += kLanes) store(weights + i, Vec{});
      if (begins_[r] >= ends_[r]) continue;
      partials[r].sum = softmax.exponentiate(buffers.scores + r * kSegment, begins_[r], ends_[r],
                                             partials[r].max, weights);
    }

    const Index begin = round_down(begins_[0], kDepthStep);
    const Index end = round_up(ends_[rows - 1], kDepthStep);
    Run<T> runs[kPagesInSegment];
    std::size_t count = 0;
    for (Index start = round_down(begin, kPage); start < end; start += kPage) {
      if constexpr (kQuantized) apply_scales(values_at(start), buffers.weights, start);
      const Index slot = std::max(begin, start) - start;
      runs[count++] = run_of(values_at(start) + features.begin * kPage + slot * kPanel,
                             std::min(end - start, kPage) - slot, start);
    }
    const Index size = pages_.value_size(), width = features.end - features.begin;
    multiply({buffers.weights + begin,
              kSegment,
              rows,
              {runs, count},
              kPanel * kPage,
              width / kPanel,
              buffers.values,
              size});
    for (Index r = 0; r < rows; ++r) {
      if (begins_[r] >= ends_[r]) continue;
      softmax.merge(totals[r], total_values + r * size + features.begin, partials[r],
                    buffers.values + r * size, width);
    }
  }

  const Index rows;

 private:
  T* keys_at(Index start) const { return pages_.keys<T>(span_.page_of(base_ + start), head_); }
  T* values_at(Index start) const { return pages_.values<T>(span_.page_of(base_ + start), head_); }

  Run<T> run_of(const T* panels, Index depth, Index start) const {
    const auto [target, strip, strips] = lookahead_;
    Index distance = 2 * pages_.slab;
    if (target != Lookahead::kNextHead) {
      // A lone strip fetches as fast as it reads, and a nearer page then stays in a nearer cache.
      const Index page = (base_ + start) / kPage - span_.first_page;
      const Index next = page + (strips == 1 ? 1 : kPagesInSegment);
      if (target == Lookahead::kWithinPage || next >= std::ssize(span_.table))
        return {panels, depth, kPrefetchDistance};
      distance = (span_.table[next] - span_.table[page]) * pages_.stride;
    }
    const Index step = ceil_div(kPair<T> * kPanel, strips);
    return {panels, depth, distance + strip * step * (depth / kPair<T>), step};
  }

  // Dequantizes an int8 cache's page: key scales multiply the scores, and value scales the weights.
  void apply_scales(std::int8_t* codes, float* strip, Index start) const {
    const float* scales = pages_.scales_of(codes);
    for (float* row = strip; row != strip + rows * kSegment; row += kSegment) {
      for (Index i = std::max(begin_, start); i < std::min(end_, start + kPage); i += kLanes) {
        store(row + i, load(row + i) * load(scales + i - start));
      }
    }
  }

  const Pages& pages_;
  const Span& span_;
  const Index head_, base_;
  const Lookahead lookahead_;
  Index begins_[kRows], ends_[kRows];
  Index begin_, end_;  // of all rows, in whole steps
};
