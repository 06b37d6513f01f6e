// The gradients of banded attention, from the forward pass's log-sum-exp. Weights are computed
// again a strip at a time, so memory is linear in the length.
//
//   weight = exp(score - log_sum_exp)       slope = weight * (grad . value - grad . out)
//   d query = slopes x keys                 d key = slopes' x queries     d value = weights' x
//   grads
//
// The last two sum over queries. They are formed transposed, as queries' x slopes, so that slopes
// and weights are a right-hand side and go into panels just as they are made.

template <class T>
class Backward {
  using Operand = typename Multiplier<T>::Operand;
  static constexpr Index kStrip = Multiplier<T>::kRows;
  static constexpr Index kBlock = 96;
  static constexpr Index kKeyStep = std::max(kPanel, Multiplier<T>::kDepthStep);
  static constexpr Index kAhead = 2048 / sizeof(T);
  static constexpr Index kRowRoom = kMaxHeadSize + 32, kSumStride = kSegment + kPanel;

  // Queries [first, end) of one key head. Tasks overlap in keys, so each has sums of its own:
  // [segment][keys, values][feature][key].
  struct Task {
    const Span* span;
    Index head, first, end;
    Index first_segment, segments;
    std::unique_ptr<float[]> sums;
  };
  struct alignas(64) Workspace {
    Operand queries[kBlock * kRowRoom], grads[kBlock * kRowRoom];
    Operand transposed[2][kRowRoom * kBlock];  // the same two
    Operand panels[2][kSegment * kBlock];      // slopes, weights
    Operand slopes[kStrip * kSegment];
    float scores[kStrip * kSegment], pulls[kStrip * kSegment];
    float query_grads[kBlock * kRowRoom];
    float exponents[kBlock], products[kBlock];
    Bounds bounds[kBlock];
  };

 public:
  Backward(const BackwardInputs& in, const Batch& batch, const Scoring& scoring)
      : in_(in),
        batch_(batch),
        scale_(scoring.scale),
        to_tanh_(scoring.softcap > 0 ? scoring.scale / scoring.softcap : 0),
        to_exponent_((scoring.softcap > 0 ? scoring.softcap : scoring.scale) * kLog2E),
        group_(in.queries.heads / in.keys.heads),
        size_(in.keys.padded_size),
        stride_(size_ + 32) {}

  void run(int threads, const Gradients& out) const {
    const Index units = std::ssize(batch_.spans) * in_.keys.heads;
    const Index splits = units >= 8 * threads ? 1 : threads / std::gcd<Index>(units, threads);
    const std::vector<Task> tasks = cut_tasks(splits);
    const Scratch<Workspace> spaces(threads);
    parallel_for(threads, std::ssize(tasks), [&](Index index, int worker) {
      const Task& task = tasks[index];
      std::fill_n(task.sums.get(), task.segments * 2 * size_ * kSumStride, 0.0f);
      for (Index first = task.first; first < task.end; first += kBlock) {
        run_block(task, first, std::min(kBlock, task.end - first), *spaces.at(worker), out);
      }
    });
    const Index panels = ceil_div(out.keys_in_span, kPanel);
    parallel_for(threads, units * panels, [&](Index index, int) {
      gather({&tasks[index / panels * splits], static_cast<std::size_t>(splits)},
             index % panels * kPanel, out);
    });
  }

 private:
  // Each key head of each span is cut into `splits` tasks of about equal work.
  std::vector<Task> cut_tasks(Index splits) const {
    std::vector<Task> tasks;
    for (const Span& span : batch_.spans) {
      const Bounds* bounds = &batch_.bounds[span.first_row];
      const auto work_of = [&](Index i) { return bounds[i].end - bounds[i].begin + kPanel; };
      Index work = 0;
      for (Index i = 0; i < span.count; ++i) work += work_of(i);
      for (Index head = 0; head < in_.keys.heads; ++head) {
        for (Index split = 0, token = 0, done = 0; split < splits; ++split) {
          const Index first = token;
          while (done * splits < work * (split + 1)) done += work_of(token++);
          const Index segment = token > first ? bounds[first].begin / kSegment : 0;
          const Index count =
              token > first ? ceil_div(bounds[token - 1].end, kSegment) - segment : 0;
          tasks.push_back(
              {&span, head, first * group_, token * group_, segment, count,
               std::make_unique_for_overwrite<float[]>(count * 2 * size_ * kSumStride)});
        }
      }
    }
    return tasks;
  }

  void run_block(const Task& task, Index first, Index count, Workspace& space,
                 const Gradients& out) const {
    const Index rows = round_up(count, kStrip), features = in_.keys.head_size;
    const auto row_of = [&](Index r) { return task.span->first_row + (first + r) / group_; };
    const auto head_of = [&](Index r) { return task.head * group_ + (first + r) % group_; };
    for (Index r = 0; r < rows; ++r) {
      Operand *const query = space.queries + r * stride_, *const grad = space.grads + r * stride_;
      std::fill(query + (r < count ? features : 0), query + size_, Operand{});
      std::fill(grad + (r < count ? features : 0), grad + size_, Operand{});
      std::fill_n(space.query_grads + r * stride_, size_, 0.0f);
      if (r >= count) {  // padding, which sees no key
        space.bounds[r] = {space.bounds[r - 1].end, space.bounds[r - 1].end};
        continue;
      }
      const Index row = row_of(r), head = head_of(r), at = row * in_.queries.heads + head;
      const T *const given = in_.grads.at<T>(row, head), *const result = in_.outs.at<T>(row, head);
      convert(in_.queries.at<T>(row, head), query, features);
      Vec product{};
      for_vectors(features, [&](Index i, auto n) {
        store(grad + i, load(given + i, n), n);
        product = fma(load(given + i, n), load(result + i, n), product);
      });
      space.products[r] = out.products[at] = sum_lanes(product);
      space.exponents[r] = in_.log_sum_exp[at] * kLog2E;
      space.bounds[r] = batch_.bounds[row];
    }
    for (Index i = 0; i < size_; ++i) {
      for (Index r = 0; r < rows; ++r) {
        space.transposed[0][i * kBlock + r] = space.queries[r * stride_ + i];
        space.transposed[1][i * kBlock + r] = space.grads[r * stride_ + i];
      }
    }
    const Index end = space.bounds[rows - 1].end;
    for (Index base = round_down(space.bounds[0].begin, kSegment); base < end; base += kSegment) {
      run_segment(task, rows, base, space);
    }
    for (Index r = 0; r < count; ++r) {
      convert(space.query_grads + r * stride_, out.queries.at<T>(row_of(r), head_of(r)), features);
    }
  }

  // The keys, counted from `base`, that rows [first, last] of the block see in that segment.
  static Bounds seen(const Workspace& space, Index first, Index last, Index base) {
    return {std::clamp<Index>(space.bounds[first].begin - base, 0, kSegment),
            std::clamp<Index>(space.bounds[last].end - base, 0, kSegment)};
  }
  static Bounds rounded(Bounds keys) {
    if (keys.begin >= keys.end) return {0, 0};
    return {round_down(keys.begin, kKeyStep), round_up(keys.end, kKeyStep)};
  }

  void run_segment(const Task& task, Index rows, Index base, Workspace& space) const {
    const Bounds all = rounded(seen(space, 0, rows - 1, base));
    if (all.begin == all.end) return;
    for (Index r = 0; r < rows; r += kStrip) run_strip(task, r, base, all, space);

    const Multiplier<Operand> multiply;
    float* sums = task.sums.get() + (base / kSegment - task.first_segment) * 2 * size_ * kSumStride;
    // A few panels at a time, which stay in the L1 cache while all the features pass.
    for (Index side = 0; side < 2; ++side) {
      for (Index key = all.begin; key < all.end; key += kPage) {
        const Run<Operand> run{space.panels[side] + key * kBlock, rows, 0};
        for (Index i = 0; i < size_; i += kStrip) {
          multiply({space.transposed[side] + i * kBlock,
                    kBlock,
                    std::min(kStrip, size_ - i),
                    {&run, 1},
                    kPanel * kBlock,
                    std::min(kPage, all.end - key) / kPanel,
                    sums + (side * size_ + i) * kSumStride + key,
                    kSumStride,
                    true});
        }
      }
    }
  }

  // Adds to the strip's query gradients, and fills its rows of the panels over the keys `all`.
  void run_strip(const Task& task, Index first, Index base, Bounds all, Workspace& space) const {
    const Multiplier<T> multiply;
    const auto [begin, end] = rounded(seen(space, first, first + kStrip - 1, base));
    Run<T> key_runs[kSegment / kPage];
    std::size_t runs = 0;
    for (Index page_start = round_down(begin, kPage); page_start < end; page_start += kPage) {
      const Index page = task.span->page_of(base + page_start);
      const Index from = std::max(begin, page_start), to = std::min(end, page_start + kPage);
      const auto dot = [&](const Operand* left, const Pages& right, float* results) {
        const Run<T> run{right.keys<T>(page, task.head) + (from - page_start) * size_, size_,
                         kAhead};
        multiply({left + first * stride_,
                  stride_,
                  kStrip,
                  {&run, 1},
                  kPanel * size_,
                  (to - from) / kPanel,
                  results + from,
                  kSegment});
      };
      dot(space.queries, in_.keys, space.scores);
      dot(space.grads, in_.values, space.pulls);
      key_runs[runs++] = {in_.keys.values<T>(page, task.head) + (from - page_start) * kPanel,
                          to - from, kAhead};
    }
    for (Index r = 0; r < kStrip; ++r) {
      weigh(space, first, r, seen(space, first + r, first + r, base), all);
    }
    if (runs == 0) return;
    multiply({space.slopes + begin,
              kSegment,
              kStrip,
              {key_runs, runs},
              kPanel * kPage,
              size_ / kPanel,
              space.query_grads + first * stride_,
              stride_,
              true});
  }

  SASH_INLINE void weigh(Workspace& space, Index first, Index r, Bounds own, Bounds all) const {
    const Index row = first + r;
    for (Index i = all.begin; i < all.end; i += kLanes) {
      Vec weight{}, slope{};
      if (i + kLanes > own.begin && i < own.end && own.begin < own.end) {
        Vec score = load(space.scores + r * kSegment + i), gain = splat(scale_);
        if (to_tanh_ != 0) {
          score = tanh(score * to_tanh_);
          gain *= fma(-score, score, splat(1));
        }
        weight = exp2<Operand>(fma(score, splat(to_exponent_), splat(-space.exponents[row])));
        slope = weight * (load(space.pulls + r * kSegment + i) - space.products[row]) * gain;
        if (i < own.begin || i + kLanes > own.end) {
          const Vec key = lane_numbers() + static_cast<float>(i);
          const auto inside =
              (key >= static_cast<float>(own.begin)) & (key < static_cast<float>(own.end));
          weight = inside ? weight : 0;
          slope = inside ? slope : 0;
        }
      }
      store(space.slopes + r * kSegment + i, slope);
      store_in_panels(space.panels[0], row, i, slope);
      store_in_panels(space.panels[1], row, i, weight);
    }
  }

  // Rows come in order, so the second of a pair finds the first in place.
  SASH_INLINE static void store_in_panels(Operand* panels, Index row, Index key, Vec x) {
    Operand* to = panels + round_down(key, kPanel) * kBlock +
                  panel_offset<Operand>(round_down(row, kPair<Operand>), key % kPanel);
    if constexpr (kPair<Operand> == 1) {
      store(to, x);
    } else {
      const Bits own = extend(narrow<Operand>(x));
      write_lanes(to, row % 2 ? read_lanes<Bits>(to) | own << 16 : own, kLanes);
    }
  }

  // Adds up the tasks' sums for one panel of keys, and turns them back into rows.
  void gather(std::span<const Task> tasks, Index key, const Gradients& out) const {
    const Index first_row = (tasks[0].span - batch_.spans.data()) * out.keys_in_span + key;
    for (Index side = 0; side < 2; ++side) {
      alignas(64) float rows[kPanel][kRowRoom];
      for (auto& row : rows) std::fill_n(row, size_, 0.0f);
      for (const Task& task : tasks) {
        const Index segment = key / kSegment - task.first_segment;
        if (segment < 0 || segment >= task.segments) continue;
        const float* sums = &task.sums[(2 * segment + side) * size_ * kSumStride + key % kSegment];
        for (Index i = 0; i < size_; ++i) {
          for (Index k = 0; k < kPanel; ++k) rows[k][i] += sums[i * kSumStride + k];
        }
      }
      for (Index k = 0; k < std::min(kPanel, out.keys_in_span - key); ++k) {
        convert(rows[k], (side ? out.values : out.keys).at<T>(first_row + k, tasks[0].head),
                in_.keys.head_size);
      }
    }
  }

  const BackwardInputs& in_;
  const Batch& batch_;
  const float scale_, to_tanh_, to_exponent_;
  const Index group_, size_, stride_;
};
