// Banded attention over page tables.
//
// Keys form segments of 256 by absolute position. A query computes a separate softmax over each
// segment and merges them in ascending order. Rounding depends only on that order, so prefill,
// decode and split-KV decode give bit-identical results.
//
// The queries of one KV head are ordered by position, with the heads of its GQA group innermost. A
// strip (the rows of one matrix product) then spans few positions, and computes few masked scores.

constexpr Index kSegment = 256;

template <class T>
class Attention {
  using Operand = typename Multiplier<T>::Operand;
  static constexpr bool kQuantized = std::is_same_v<T, std::int8_t>;
  static constexpr Index kStrip = Multiplier<T>::kRows;
  // With a segment's keys and values, this many queries and totals still fit a 1 MB L2 cache.
  static constexpr Index kMaxBlock = 192;
  static constexpr Index kKeyStep = std::max(kPanel, Multiplier<T>::kDepthStep);
  // The hardware prefetcher loses the stream at every page, so prefetch far enough to hide latency.
  static constexpr Index kPrefetchDistance = 2048 / sizeof(T);

  // Queries [first, first + rows) of one KV head, and the key segments that they see.
  struct Block {
    const Span* span;
    Index head, first, rows;
    Index first_segment, segments;
    Index split_offset = -1;  // index of its first partial result; -1 if it is not split
  };
  struct Task {
    const Block* block;
    Index first_segment, segments;
  };
  struct Totals {
    Partial* partials;
    float* values;
  };
  struct alignas(64) Workspace {
    Operand queries[(kMaxBlock + kStrip) * (kMaxHeadSize + 32)];
    float scores[kStrip * kSegment];
    Operand weights[kStrip * kSegment];
    float values[kStrip * kMaxHeadSize];
    float total_values[kMaxBlock * kMaxHeadSize];
    Partial totals[kMaxBlock];
  };

 public:
  Attention(const Pages& pages, const Batch& batch, const Scoring& scoring, Index heads)
      : pages_(pages),
        batch_(batch),
        sinks_(scoring.sinks),
        softmax_(scoring),
        group_(heads / pages.heads),
        size_(pages.padded_size),
        query_stride_(size_ + 32) {}

  // query(row, head, Operand*) loads a query; result(row, head, float*, log_sum_exp) stores its
  // output. Both are called from several threads. A split block loads its queries once per segment.
  template <class Query, class Result>
  void run(const Threads& threads, const Query& query, const Result& result) const {
    std::vector<Block> blocks = make_blocks(threads.count);
    const Index split_rows = split_long_blocks(blocks, threads.count);
    std::vector<Task> tasks;
    std::vector<const Block*> split_blocks;
    for (const Block& block : blocks) {
      const Index step = block.split_offset < 0 ? block.segments : 1;
      for (Index s = 0; s < block.segments; s += step) {
        tasks.push_back({&block, block.first_segment + s, step});
      }
      if (block.split_offset >= 0) split_blocks.push_back(&block);
    }

    const Scratch<Workspace> workspaces(threads.count);
    const Scratch<Partial> partials(split_rows);
    const Scratch<float> partial_values(split_rows * size_);
    const auto split_totals = [&](const Block& block, Index segment) {
      const Index at = block.split_offset + (segment - block.first_segment) * block.rows;
      return Totals{partials.at(at), partial_values.at(at * size_)};
    };

    parallel_for(threads, std::ssize(tasks), [&](Index index, int worker) {
      const Task& task = tasks[index];
      const Block& block = *task.block;
      Workspace& space = *workspaces.at(worker);
      for (Index r = 0; r < block.rows; ++r) {
        Operand* to = space.queries + r * query_stride_;
        query(row_of(block, r), head_of(block, r), to);
        std::fill(to + pages_.head_size, to + size_, Operand{});
      }
      if (block.split_offset < 0) {
        attend(task, space, start(block, space));
        finish(block, space, result);
      } else {
        const Totals totals = split_totals(block, task.first_segment);
        std::fill_n(totals.partials, block.rows, Partial{});
        attend(task, space, totals);
      }
    });

    parallel_for(threads, std::ssize(split_blocks), [&](Index index, int worker) {
      const Block& block = *split_blocks[index];
      const Totals totals = start(block, *workspaces.at(worker));
      for (Index s = 0; s < block.segments; ++s) {
        const Totals next = split_totals(block, block.first_segment + s);
        for (Index r = 0; r < block.rows; ++r) {
          if (next.partials[r].sum == 0) continue;
          softmax_.merge(totals.partials[r], totals.values + r * size_, next.partials[r],
                         next.values + r * size_, size_);
        }
      }
      finish(block, *workspaces.at(worker), result);
    });
  }

 private:
  // 32-bit division is faster than 64-bit.
  Index token_of(const Block& block, Index r) const {
    return static_cast<std::uint32_t>(block.first + r) / static_cast<std::uint32_t>(group_);
  }
  Index row_of(const Block& b, Index r) const { return b.span->first_row + token_of(b, r); }
  Index head_of(const Block& b, Index r) const {
    return (b.head - token_of(b, r)) * group_ + b.first + r;
  }

  std::vector<Block> make_blocks(int threads) const {
    const Index even_share = ceil_div(batch_.rows * group_ * pages_.heads, 4 * threads);
    const Index size = std::min(kMaxBlock, round_up(std::max(even_share, group_), kStrip));
    std::vector<Block> blocks;
    for (const Span& span : batch_.spans) {
      for (Index head = 0; head < pages_.heads; ++head) {
        for (Index first = 0; first < span.count * group_; first += size) {
          Block block{&span, head, first, std::min(size, span.count * group_ - first), 0, 0};
          block.first_segment = batch_.bounds[row_of(block, 0)].begin / kSegment;
          const Index end = batch_.bounds[row_of(block, block.rows - 1)].end;
          block.segments = std::max<Index>(1, ceil_div(end, kSegment) - block.first_segment);
          blocks.push_back(block);
        }
      }
    }
    return blocks;
  }

  // Split-KV, as in flash-decoding. A block with a large share of the work, such as a long decode
  // on one KV head, would leave threads idle, so each of its segments becomes a task. Returns the
  // number of partial results to allocate.
  static Index split_long_blocks(std::vector<Block>& blocks, int threads) {
    Index work = 0, split_rows = 0;
    for (const Block& block : blocks) work += block.rows * block.segments;
    for (Block& block : blocks) {
      if (threads > 1 && block.segments > 1 && block.rows * block.segments * 2 * threads > work) {
        block.split_offset = split_rows;
        split_rows += block.rows * block.segments;
      }
    }
    return split_rows;
  }

  Totals start(const Block& block, Workspace& space) const {
    std::fill_n(space.totals, block.rows, Partial{});
    if (!sinks_.empty()) {
      for (Index r = 0; r < block.rows; ++r) {
        space.totals[r] = softmax_.sink(sinks_[head_of(block, r)]);
      }
      std::fill_n(space.total_values, block.rows * size_, 0.0f);
    }
    return {space.totals, space.total_values};
  }

  template <class Result>
  void finish(const Block& block, Workspace& space, const Result& result) const {
    for (Index r = 0; r < block.rows; ++r) {
      float* values = space.total_values + r * size_;
      const Vec inverse = splat(1 / space.totals[r].sum);
      const bool fully_masked = space.totals[r].sum == 0;  // no visible key: the output is zero
      for (Index i = 0; i < size_; i += kLanes) {
        store(values + i, fully_masked ? Vec{} : load(values + i) * inverse);
      }
      result(row_of(block, r), head_of(block, r), values,
             [&] { return softmax_.log_sum_exp(space.totals[r]); });
    }
  }

  void attend(const Task& task, Workspace& space, Totals totals) const {
    const Multiplier<T> multiply;
    for (Index s = task.first_segment; s < task.first_segment + task.segments; ++s) {
      for (Index r = 0; r < task.block->rows; r += kStrip) {
        attend_strip(multiply, *task.block, r, s * kSegment, space,
                     {totals.partials + r, totals.values + r * size_});
      }
    }
  }

  // Merges the segment that starts at position `base` into the strip that starts at `first_row`.
  // Key indices are relative to `base`.
  void attend_strip(const Multiplier<T>& multiply, const Block& block, Index first_row, Index base,
                    Workspace& space, Totals totals) const {
    const Index rows = std::min(kStrip, block.rows - first_row);
    Index begins[kStrip], ends[kStrip];
    for (Index r = 0; r < rows; ++r) {
      const Bounds seen = batch_.bounds[row_of(block, first_row + r)];
      begins[r] = std::clamp<Index>(seen.begin - base, 0, kSegment);
      ends[r] = std::clamp<Index>(seen.end - base, 0, kSegment);
    }
    if (begins[0] >= ends[rows - 1]) return;
    const Index begin = round_down(begins[0], kKeyStep), end = round_up(ends[rows - 1], kKeyStep);
    const Index value_begin = round_down(begins[0], Multiplier<T>::kDepthStep);
    const Index value_end = round_up(ends[rows - 1], Multiplier<T>::kDepthStep);

    Run<T> value_runs[kSegment / kPage];
    std::size_t runs = 0;
    for (Index page_start = round_down(begin, kPage); page_start < end; page_start += kPage) {
      const Index page = block.span->page_of(base + page_start);
      const Index from = std::max(begin, page_start), to = std::min(end, page_start + kPage);
      const Run<T> keys{pages_.keys<T>(page, block.head) + (from - page_start) * size_, size_,
                        kPrefetchDistance};
      multiply({space.queries + first_row * query_stride_,
                query_stride_,
                rows,
                {&keys, 1},
                kPanel * size_,
                (to - from) / kPanel,
                space.scores + from,
                kSegment});
      if constexpr (kQuantized) {
        apply_scales(pages_.keys<T>(page, block.head), space.scores, rows, page_start, from, to);
      }
      const Index slot = std::max(value_begin, page_start) - page_start;
      value_runs[runs++] = {pages_.values<T>(page, block.head) + slot * kPanel,
                            std::min(value_end - page_start, kPage) - slot, kPrefetchDistance};
    }

    // Two loops, so that one row's reduction overlaps the next row's work.
    Partial partials[kStrip];
    for (Index r = 0; r < rows; ++r) {
      if (begins[r] >= ends[r]) continue;
      partials[r].max = softmax_.cap_and_mask(space.scores + r * kSegment, begins[r], ends[r]);
    }
    for (Index r = 0; r < rows; ++r) {
      Operand* weights = space.weights + r * kSegment;
      for (Index i = begin; i < begins[r]; i += kLanes) store(weights + i, Vec{});
      for (Index i = round_up(ends[r], kLanes); i < end; i += kLanes) store(weights + i, Vec{});
      if (begins[r] >= ends[r]) continue;
      partials[r].sum = softmax_.exponentiate(space.scores + r * kSegment, begins[r], ends[r],
                                              partials[r].max, weights);
    }
    if constexpr (kQuantized) {
      for (Index page_start = round_down(begin, kPage); page_start < end; page_start += kPage) {
        T* values = pages_.values<T>(block.span->page_of(base + page_start), block.head);
        apply_scales(values, space.weights, rows, page_start, std::max(begin, page_start),
                     std::min(end, page_start + kPage));
      }
    }

    multiply({space.weights + value_begin,
              kSegment,
              rows,
              {value_runs, runs},
              kPanel * kPage,
              size_ / kPanel,
              space.values,
              size_});
    for (Index r = 0; r < rows; ++r) {
      if (begins[r] >= ends[r]) continue;
      softmax_.merge(totals.partials[r], totals.values + r * size_, partials[r],
                     space.values + r * size_, size_);
    }
  }

  // Dequantizes an int8 cache: key scales multiply the scores, and value scales the weights.
  void apply_scales(std::int8_t* codes, float* strip, Index rows, Index page_start, Index from,
                    Index to) const {
    const float* scales = pages_.scales_of(codes);
    for (float* row = strip; row != strip + rows * kSegment; row += kSegment) {
      for (Index i = from; i < to; i += kLanes) {
        store(row + i, load(row + i) * load(scales + i - page_start));
      }
    }
  }

  const Pages& pages_;
  const Batch& batch_;
  const std::vector<float>& sinks_;
  const Softmax softmax_;
  const Index group_, size_;
  const Index query_stride_;  // padded, or a strip's rows would share a few cache sets
};

// Like Attention::run, plus anchors: these get a first pass, whose output is merged with the
// window's by log-sum-exp. `query` also receives the pass's batch, because the two passes rotate
// queries by different positions.
template <class T, class Query, class Result>
void attend_batch(const Threads& threads, const Pages& pages, const Batch& batch,
                  const Scoring& scoring, Index heads, const Query& query, const Result& result) {
  const Index size = pages.padded_size, count = batch.anchors ? batch.rows * heads : 0;
  const Scratch<float> anchor_values(count * size), anchor_lses(count);
  const Scoring without_sinks{scoring.scale, scoring.softcap, {}};
  const Softmax logits({1, 0, {}});
  for (const Batch* pass : {static_cast<const Batch*>(batch.anchors.get()), &batch}) {
    if (!pass) continue;
    const auto load_query = [&](Index row, Index head, auto* to) { query(*pass, row, head, to); };
    const auto store_result = [&](Index row, Index head, float* values, auto log_sum_exp) {
      if (count == 0) return result(row, head, values, log_sum_exp);
      float* const anchor_out = anchor_values.at((row * heads + head) * size);
      float& anchor_lse = *anchor_lses.at(row * heads + head);
      if (pass != &batch) {
        std::copy_n(values, size, anchor_out);
        anchor_lse = log_sum_exp();
        return;
      }
      Partial total{log_sum_exp(), 1};
      if (anchor_lse != -kInfinity) logits.merge(total, values, {anchor_lse, 1}, anchor_out, size);
      for (Index i = 0; i < size; i += kLanes) store(values + i, load(values + i) / total.sum);
      result(row, head, values, [&] { return logits.log_sum_exp(total); });
    };
    Attention<T>(pages, *pass, pass == &batch ? scoring : without_sinks, heads)
        .run(threads, load_query, store_result);
  }
}
