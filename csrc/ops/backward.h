// The backward pass of banded attention. As in FlashAttention, the softmax weights are recomputed
// from the log-sum-exp, a strip at a time, so memory is linear in the length.
//
//   weights       P  = exp(S - log_sum_exp)
//   weight_grads  dP = dO V^T
//   deltas        D  = rowsum(dO * O)
//   score_grads   dS = P * (dP - D)
//   dQ = dS K,  dK = dS^T Q,  dV = P^T dO
//
// dK and dV are computed transposed (Q^T dS and dO^T P). That makes dS and P right-hand operands,
// which can be written straight into panels.

template <class T>
class Backward {
  using Operand = typename Multiplier<T>::Operand;
  static constexpr Index kStrip = Multiplier<T>::kRows;
  static constexpr Index kBlock = 96;
  static constexpr Index kKeyStep = std::max(kPanel, Multiplier<T>::kDepthStep);
  static constexpr Index kPrefetchDistance = 2048 / sizeof(T);
  static constexpr Index kMaxRowStride = kMaxHeadSize + 32, kSumStride = kSegment + kPanel;

  // Queries [first, end) of one KV head. Tasks overlap in keys, so each accumulates dK and dV in
  // private `sums`, laid out as [segment][dK, dV][feature][key].
  struct Task {
    const Span* span;
    Index head, first, end;
    Index first_segment, segments;
    std::unique_ptr<float[]> sums;
  };
  struct alignas(64) Workspace {
    Operand queries[kBlock * kMaxRowStride], grads[kBlock * kMaxRowStride];
    Operand transposed[2][kMaxRowStride * kBlock];  // queries, grads
    Operand panels[2][kSegment * kBlock];           // score_grads, weights
    Operand score_grads[kStrip * kSegment];
    float scores[kStrip * kSegment], weight_grads[kStrip * kSegment];
    float query_grads[kBlock * kMaxRowStride];
    float exponents[kBlock], deltas[kBlock];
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

  void run(const Threads& threads, const Gradients& out) const {
    const Index units = std::ssize(batch_.spans) * in_.keys.heads;
    const Index splits =
        units >= 8 * threads.count ? 1 : threads.count / std::gcd<Index>(units, threads.count);
    const std::vector<Task> tasks = make_tasks(splits);
    const Scratch<Workspace> workspaces(threads.count);
    parallel_for(threads, std::ssize(tasks), [&](Index index, int worker) {
      const Task& task = tasks[index];
      std::fill_n(task.sums.get(), task.segments * 2 * size_ * kSumStride, 0.0f);
      for (Index first = task.first; first < task.end; first += kBlock) {
        run_block(task, first, std::min(kBlock, task.end - first), *workspaces.at(worker), out);
      }
    });
    const Index panels = ceil_div(out.keys_per_span, kPanel);
    parallel_for(threads, units * panels, [&](Index index, int) {
      reduce_key_panel({&tasks[index / panels * splits], static_cast<std::size_t>(splits)},
                       index % panels * kPanel, out);
    });
  }

 private:
  // Each key head of each span is cut into `splits` tasks of about equal work.
  std::vector<Task> make_tasks(Index splits) const {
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
      const T *const out_grad = in_.grads.at<T>(row, head), *const result =
                                                                in_.outs.at<T>(row, head);
      convert(in_.queries.at<T>(row, head), query, features);
      Vec delta{};
      for_vectors(features, [&](Index i, auto n) {
        store(grad + i, load(out_grad + i, n), n);
        delta = fma(load(out_grad + i, n), load(result + i, n), delta);
      });
      space.deltas[r] = out.deltas[at] = sum_lanes(delta);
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
  static Bounds visible_keys(const Workspace& space, Index first, Index last, Index base) {
    return {std::clamp<Index>(space.bounds[first].begin - base, 0, kSegment),
            std::clamp<Index>(space.bounds[last].end - base, 0, kSegment)};
  }
  static Bounds rounded(Bounds keys) {
    if (keys.begin >= keys.end) return {0, 0};
    return {round_down(keys.begin, kKeyStep), round_up(keys.end, kKeyStep)};
  }

  void run_segment(const Task& task, Index rows, Index base, Workspace& space) const {
    const Bounds all = rounded(visible_keys(space, 0, rows - 1, base));
    if (all.begin == all.end) return;
    for (Index r = 0; r < rows; r += kStrip) run_strip(task, r, base, all, space);

    const Multiplier<Operand> multiply;
    float* sums = task.sums.get() + (base / kSegment - task.first_segment) * 2 * size_ * kSumStride;
    // One page of keys at a time, so that its panels stay in L1 across the loop over features.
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
    const auto [begin, end] = rounded(visible_keys(space, first, first + kStrip - 1, base));
    Run<T> key_runs[kSegment / kPage];
    std::size_t runs = 0;
    for (Index page_start = round_down(begin, kPage); page_start < end; page_start += kPage) {
      const Index page = task.span->page_of(base + page_start);
      const Index from = std::max(begin, page_start), to = std::min(end, page_start + kPage);
      const auto dot = [&](const Operand* left, const Pages& right, float* results) {
        const Run<T> run{right.keys<T>(page, task.head) + (from - page_start) * size_, size_,
                         kPrefetchDistance};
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
      dot(space.grads, in_.values, space.weight_grads);
      key_runs[runs++] = {in_.keys.values<T>(page, task.head) + (from - page_start) * kPanel,
                          to - from, kPrefetchDistance};
    }
    for (Index r = 0; r < kStrip; ++r) {
      softmax_backward(space, first, r, visible_keys(space, first + r, first + r, base), all);
    }
    if (runs == 0) return;
    multiply({space.score_grads + begin,
              kSegment,
              kStrip,
              {key_runs, runs},
              kPanel * kPage,
              size_ / kPanel,
              space.query_grads + first * stride_,
              stride_,
              true});
  }

  SASH_INLINE void softmax_backward(Workspace& space, Index first, Index r, Bounds visible,
                                    Bounds all) const {
    const Index row = first + r;
    for (Index i = all.begin; i < all.end; i += kLanes) {
      Vec weight{}, score_grad{};
      if (i + kLanes > visible.begin && i < visible.end && visible.begin < visible.end) {
        Vec score = load(space.scores + r * kSegment + i), gain = splat(scale_);
        if (to_tanh_ != 0) {
          score = tanh(score * to_tanh_);
          gain *= fma(-score, score, splat(1));
        }
        weight = exp2<Operand>(fma(score, splat(to_exponent_), splat(-space.exponents[row])));
        score_grad =
            weight * (load(space.weight_grads + r * kSegment + i) - space.deltas[row]) * gain;
        if (i < visible.begin || i + kLanes > visible.end) {
          const Vec key = lane_numbers() + static_cast<float>(i);
          const auto inside =
              (key >= static_cast<float>(visible.begin)) & (key < static_cast<float>(visible.end));
          weight = inside ? weight : 0;
          score_grad = inside ? score_grad : 0;
        }
      }
      store(space.score_grads + r * kSegment + i, score_grad);
      store_in_panels(space.panels[0], row, i, score_grad);
      store_in_panels(space.panels[1], row, i, weight);
    }
  }

  // bfloat16 interleaves pairs of rows. Rows arrive in order, so an odd row joins the even one.
  SASH_INLINE static void store_in_panels(Operand* panels, Index row, Index key, Vec x) {
    Operand* to = panels + round_down(key, kPanel) * kBlock +
                  panel_offset<Operand>(round_down(row, kPair<Operand>), key % kPanel);
    if constexpr (kPair<Operand> == 1) {
      store(to, x);
    } else {
      const Bits bits = extend(narrow<Operand>(x));
      write_lanes(to, row % 2 ? read_lanes<Bits>(to) | bits << 16 : bits, kLanes);
    }
  }

  // Sums dK and dV over the tasks for one panel of keys, and transposes them back into rows.
  void reduce_key_panel(std::span<const Task> tasks, Index key, const Gradients& out) const {
    const Index first_row = (tasks[0].span - batch_.spans.data()) * out.keys_per_span + key;
    for (Index side = 0; side < 2; ++side) {
      alignas(64) float rows[kPanel][kMaxRowStride];
      for (auto& row : rows) std::fill_n(row, size_, 0.0f);
      for (const Task& task : tasks) {
        const Index segment = key / kSegment - task.first_segment;
        if (segment < 0 || segment >= task.segments) continue;
        const float* sums = &task.sums[(2 * segment + side) * size_ * kSumStride + key % kSegment];
        for (Index i = 0; i < size_; ++i) {
          for (Index k = 0; k < kPanel; ++k) rows[k][i] += sums[i * kSumStride + k];
        }
      }
      for (Index k = 0; k < std::min(kPanel, out.keys_per_span - key); ++k) {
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
