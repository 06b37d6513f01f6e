// Banded attention over page tables.
//
// Keys form segments of 256 by absolute position. A query computes a separate softmax over each
// segment and merges them in ascending order. Rounding depends only on that order, so prefill,
// decode and split-KV decode give bit-identical results.
//
// The queries of one KV head are ordered by position, with the heads of its GQA group innermost. A
// strip (the rows of one matrix product) then spans few positions, and computes few masked scores.

template <class T>
class Attention {
  using Operand = typename Multiplier<T>::Operand;
  static constexpr Index kStrip = Multiplier<T>::kRows;
  // With a segment's keys and values, this many queries and totals still fit a 1 MB L2 cache.
  static constexpr Index kMaxBlock = 192;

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
    typename Strip<T>::Buffers strip;
    float total_values[kMaxBlock * kMaxHeadSize];
    Partial totals[kMaxBlock];
    T segment[2 * kSegment * kMaxHeadSize];  // of plain keys and values
  };

 public:
  // With `plain`, each task packs the segments that it reads, and `pages` only describes them.
  Attention(const Pages& pages, const PlainKeys* plain, const Batch& batch, const Scoring& scoring,
            Index heads)
      : pages_(pages),
        plain_(plain),
        batch_(batch),
        sinks_(scoring.sinks),
        softmax_(scoring),
        group_(heads / pages.heads),
        size_(pages.value_size()),
        query_stride_(pages.padded_size + 32) {}

  // query(row, head, Operand*) loads a query; result(row, head, float*, log_sum_exp) stores its
  // output. Both are called from several threads. A split block loads its queries once per segment.
  template <class Query, class Result>
  void run(const Threads& threads, const Query& query, const Result& result) const {
    std::vector<Block> blocks = make_blocks(threads.count);
    const bool finely = !plain_ && 2 * count_segments(blocks) <= threads.count;
    const Index split_rows = split_long_blocks(blocks, threads.count, finely);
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
    const auto split_row = [&](const Block& block, Index segment) {
      return block.split_offset + (segment - block.first_segment) * block.rows;
    };

    // Where even segments are too few for the threads, as in decode on one KV head, a first loop
    // scores each page, and the second then takes a slice of each segment's features.
    const Scratch<float> scores(finely ? split_rows * kSegment : 0);
    const auto scores_of = [&](const Task& task) {
      return finely ? scores.at(split_row(*task.block, task.first_segment) * kSegment) : nullptr;
    };
    const Index slices = finely ? kPagesInSegment : 1;
    if (finely) {
      parallel_for(threads, std::ssize(tasks) * slices, [&](Index index, int worker) {
        const Task& task = tasks[index / slices];
        load_queries(*task.block, *workspaces.at(worker), query);
        score_page(task, index % slices * kPage, *workspaces.at(worker), scores_of(task));
      });
    }

    parallel_for(threads, std::ssize(tasks) * slices, [&](Index index, int worker) {
      const Task& task = tasks[index / slices];
      const Block& block = *task.block;
      Workspace& space = *workspaces.at(worker);
      if (!finely) load_queries(block, space, query);
      if (block.split_offset < 0) {
        attend(task, space, nullptr, {0, size_}, start(block, space));
        return finish(block, space, result);
      }
      const Index slice = index % slices, row = split_row(block, task.first_segment);
      const auto edge = [&](Index n) { return round_down(size_ * n / slices, kPanel); };
      std::fill_n(space.totals, block.rows, Partial{});
      attend(task, space, scores_of(task), {edge(slice), edge(slice + 1)},
             {space.totals, partial_values.at(row * size_)});
      if (slice == 0) std::copy_n(space.totals, block.rows, partials.at(row));
    });

    // A long decode on one KV head has a single block, whose rows the threads can share.
    const bool is_long = split_rows > 8 * group_ * std::ssize(split_blocks);
    const Index parts = is_long && std::ssize(split_blocks) < threads.count ? group_ : 1;
    parallel_for(threads, std::ssize(split_blocks) * parts, [&](Index index, int worker) {
      const Block& block = *split_blocks[index / parts];
      const Index first = block.rows * (index % parts) / parts;
      Block part = block;
      part.first += first, part.rows = block.rows * (index % parts + 1) / parts - first;
      const Totals totals = start(part, *workspaces.at(worker));
      for (Index s = 0; s < block.segments; ++s) {
        const Index row = split_row(block, block.first_segment + s) + first;
        const Totals next{partials.at(row), partial_values.at(row * size_)};
        for (Index r = 0; r < part.rows; ++r) {
          if (next.partials[r].sum == 0) continue;
          softmax_.merge(totals.partials[r], totals.values + r * size_, next.partials[r],
                         next.values + r * size_, size_);
        }
      }
      finish(part, *workspaces.at(worker), result);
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

  static Index count_segments(const std::vector<Block>& blocks) {
    Index count = 0;
    for (const Block& block : blocks) count += block.segments;
    return count;
  }

  // Split-KV, as in flash-decoding. A block with a large share of the work, such as a long decode
  // on one KV head, would leave threads idle, so each of its segments becomes a task. Returns the
  // number of partial results to allocate.
  static Index split_long_blocks(std::vector<Block>& blocks, int threads, bool all) {
    Index work = 0, split_rows = 0;
    for (const Block& block : blocks) work += block.rows * block.segments;
    for (Block& block : blocks) {
      const bool is_long = block.segments > 1 && block.rows * block.segments * 2 * threads > work;
      if (all || (threads > 1 && is_long)) {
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

  template <class Query>
  void load_queries(const Block& block, Workspace& space, const Query& query) const {
    for (Index r = 0; r < block.rows; ++r) {
      Operand* to = space.queries + r * query_stride_;
      query(row_of(block, r), head_of(block, r), to);
      std::fill(to + pages_.head_size, to + pages_.padded_size, Operand{});
    }
  }

  void pack_segment(const Block& block, Index segment, const Pages& to) const {
    const Index begin = batch_.bounds[row_of(block, 0)].begin;
    const Index end = batch_.bounds[row_of(block, block.rows - 1)].end;
    const Bounds wanted{std::max(begin, segment * kSegment),
                        std::min(end, (segment + 1) * kSegment)};
    if constexpr (!std::is_same_v<T, std::int8_t>)
      pack_positions<T>(*plain_, block.span - batch_.spans.data(), block.head, wanted, to);
  }

  // Calls body(first row, strip) for each strip that sees a key of the task's segments.
  template <class Body>
  void for_strips(const Task& task, Workspace& space, const Body& body) const {
    const Block& block = *task.block;
    // Eight rows are faster as four and four than as six and two.
    const Index strips = ceil_div(block.rows, kStrip), height = ceil_div(block.rows, strips);
    Lookahead lookahead{Lookahead::kWithinPage, 0, strips};
    if (strips <= 2 && !plain_) {
      const bool is_short = block.segments <= 2 && block.head + 1 < pages_.heads;
      lookahead.target = is_short ? Lookahead::kNextHead : Lookahead::kLaterPage;
    }
    Pages pages = pages_;
    if (plain_) pages.data = space.segment;
    for (Index s = task.first_segment; s < task.first_segment + task.segments; ++s) {
      if (plain_) pack_segment(block, s, pages);
      for (Index first = 0; first < block.rows; first += height) {
        const auto bounds_of = [&](Index r) { return batch_.bounds[row_of(block, first + r)]; };
        lookahead.strip = first / height;
        const Strip<T> strip(pages, *block.span, plain_ ? 0 : block.head, s,
                             std::min(height, block.rows - first), bounds_of, lookahead);
        if (!strip.is_empty()) body(first, strip);
      }
    }
  }

  void score_page(const Task& task, Index key, Workspace& space, float* scores) const {
    const Multiplier<T> multiply;
    for_strips(task, space, [&](Index first, const Strip<T>& strip) {
      strip.score(multiply, space.queries + first * query_stride_, query_stride_,
                  {key, key + kPage}, space.strip.scores);
      for (Index at = key; at < strip.rows * kSegment; at += kSegment)
        std::copy_n(space.strip.scores + at, kPage, scores + first * kSegment + at);
    });
  }

  // `scores` is null unless score_page has filled it.
  void attend(const Task& task, Workspace& space, const float* scores, Bounds features,
              Totals totals) const {
    const Multiplier<T> multiply;
    for_strips(task, space, [&](Index first, const Strip<T>& strip) {
      if (scores) {
        std::copy_n(scores + first * kSegment, strip.rows * kSegment, space.strip.scores);
      } else {
        strip.score(multiply, space.queries + first * query_stride_, query_stride_, {0, kSegment},
                    space.strip.scores);
      }
      strip.weigh(multiply, softmax_, space.strip, features, totals.partials + first,
                  totals.values + first * size_);
    });
  }

  const Pages& pages_;
  const PlainKeys* const plain_;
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
                  const Scoring& scoring, Index heads, const Query& query, const Result& result,
                  const PlainKeys* plain = nullptr) {
  const Index size = pages.value_size(), count = batch.anchors ? batch.rows * heads : 0;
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
    Attention<T>(pages, plain, *pass, pass == &batch ? scoring : without_sinks, heads)
        .run(threads, load_query, store_result);
  }
}
