// The output head.

inline float largest_of(const float* x, Index count) {
  Vec largest = splat(-kInfinity);
  for_vectors(count, [&](Index i, auto n) {
    largest = max(largest, first_lanes(load(x + i, n), n, -kInfinity));
  });
  return max_lanes(largest);
}

template <class T>
void run_head(const Threads& threads, const HeadWeights& weights, Rows x, Rows logits,
              float* log_sum_exp) {
  const Normalized<T> normalized(threads, x, weights.before, *weights.output);
  const float cap = weights.softcap;
  project(threads, normalized.operands, *weights.output, nullptr,
          [=](Index row, Index i, auto n, Vec y, Vec) {
            store(logits[row] + i, cap > 0 ? tanh(y / cap) * cap : y, n);
          });

  // Log-sum-exp over fixed chunks, merged in order, so that the thread count cannot change it.
  constexpr Index kChunk = 4096;
  const Index chunks = ceil_div(logits.width, kChunk);
  const Scratch<Partial> partials(logits.count * chunks);
  parallel_for(threads, logits.count * chunks, [&](Index task, int) {
    const Index first = task % chunks * kChunk;
    const Index count = std::min(kChunk, logits.width - first);
    const float* from = logits[task / chunks] + first;
    const float largest = largest_of(from, count);
    Vec sum{};
    for_vectors(count, [&](Index i, auto n) {
      sum += first_lanes(exp2((load(from + i, n) - largest) * kLog2E), n, 0);
    });
    *partials.at(task) = {largest, sum_lanes(sum)};
  });
  for_rows(threads, logits.count, [&](Index row) {
    const std::span<const Partial> parts(partials.at(row * chunks), chunks);
    double largest = -kInfinity, sum = 0;
    for (const Partial part : parts) largest = std::max<double>(largest, part.max);
    for (const Partial part : parts) sum += part.sum * std::exp(part.max - largest);
    log_sum_exp[row] = static_cast<float>(largest + std::log(sum));
  });
}
