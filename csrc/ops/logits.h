// The output head, and drawing a token from its logits without sorting them.

inline float largest_of(const float* x, Index count) {
  Vec largest = splat(-kInfinity);
  for_vectors(count, [&](Index i, auto n) {
    largest = max(largest, first_lanes(load(x + i, n), n, -kInfinity));
  });
  return max_lanes(largest);
}

template <class T>
void run_head(int threads, const HeadWeights& weights, Rows x, Rows logits, float* log_sum_exp) {
  const Inputs<T> inputs(threads, x, weights.before, *weights.output);
  const float cap = weights.softcap;
  project(threads, inputs, *weights.output, nullptr, [=](Index row, Index i, auto n, Vec y, Vec) {
    store(logits[row] + i, cap > 0 ? tanh(y / cap) * cap : y, n);
  });

  // Fixed stretches of the vocabulary, joined in order, as with the segments of attention.
  constexpr Index kStretch = 4096;
  const Index stretches = ceil_div(logits.width, kStretch);
  const Scratch<Partial> partials(logits.count * stretches);
  parallel_for(threads, logits.count * stretches, [&](Index task, int) {
    const Index first = task % stretches * kStretch;
    const Index count = std::min(kStretch, logits.width - first);
    const float* from = logits[task / stretches] + first;
    const float largest = largest_of(from, count);
    Vec sum{};
    for_vectors(count, [&](Index i, auto n) {
      sum += first_lanes(exp2((load(from + i, n) - largest) * kLog2E), n, 0);
    });
    *partials.at(task) = {largest, sum_lanes(sum)};
  });
  for_rows(threads, logits.count, [&](Index row) {
    const std::span<const Partial> parts(partials.at(row * stretches), stretches);
    double largest = -kInfinity, sum = 0;
    for (const Partial part : parts) largest = std::max<double>(largest, part.max);
    for (const Partial part : parts) sum += part.sum * std::exp(part.max - largest);
    log_sum_exp[row] = static_cast<float>(largest + std::log(sum));
  });
}

// Every filter keeps the logits above some floor, which is found by bisection. Blocks whose largest
// logit is under the floor are skipped, and for a trained model that is nearly all of them.
class Lottery {
  static constexpr Index kBlock = 256;

 public:
  Lottery(const float* logits, Index count)
      : logits_(logits), count_(count), blocks_(ceil_div(count, kBlock)), peaks_(blocks_) {}

  Index draw(const Filters& filters, double uniform) {
    for (Index b = 0; b < blocks_; ++b) {
      *peaks_.at(b) = largest_of(logits_ + b * kBlock, size_of(b));
    }
    const Index best_block = std::max_element(peaks_.at(0), peaks_.at(blocks_)) - peaks_.at(0);
    const float* start = logits_ + best_block * kBlock;
    const Index best = std::max_element(start, start + size_of(best_block)) - logits_;
    if (filters.temperature == 0) return best;

    const float largest = logits_[best];
    const float to_exponent = std::min(kLog2E / filters.temperature, 1e30f);
    const auto one = [&](Vec) { return splat(1); };
    const auto weight = [=](Vec logit) { return exp2((logit - largest) * to_exponent); };
    float floor = std::numeric_limits<float>::lowest();
    if (filters.top_k > 0) floor = raise(floor, largest, static_cast<double>(filters.top_k), one);
    if (filters.top_p < 1) {
      floor = raise(floor, largest, filters.top_p * total(floor, weight), weight);
    }
    if (filters.min_p > 0) {
      floor = std::max<float>(floor, largest + filters.temperature * std::log(filters.min_p));
    }

    double rest = uniform * total(floor, weight);
    Index chosen = best;
    for (Index b = 0; b < blocks_; ++b) {
      const double mass = block_total(b, floor, weight);
      if (rest >= mass) {
        rest -= mass;
        continue;
      }
      for (Index i = b * kBlock; i < b * kBlock + size_of(b) && rest >= 0; ++i) {
        const float share = logits_[i] >= floor ? weight(splat(logits_[i]))[0] : 0;
        if (share > 0) chosen = i;
        rest -= share;
      }
      break;
    }
    return chosen;
  }

 private:
  Index size_of(Index block) const { return std::min(kBlock, count_ - block * kBlock); }

  template <class Measure>
  SASH_INLINE float block_total(Index block, float floor, const Measure& measure) const {
    if (*peaks_.at(block) < floor) return 0;
    Vec sum{};
    for_vectors(size_of(block), [&](Index i, auto n) {
      const Vec logit = first_lanes(load(logits_ + block * kBlock + i, n), n, -kInfinity);
      sum += logit >= floor ? measure(logit) : 0;
    });
    return sum_lanes(sum);
  }

  // Stops early once the sum is `enough`.
  template <class Measure>
  double total(float floor, const Measure& measure, double enough = kInfinity) const {
    double sum = 0;
    for (Index b = 0; b < blocks_ && sum < enough; ++b) sum += block_total(b, floor, measure);
    return sum;
  }

  // The highest floor in [low, high] that still keeps `wanted`.
  template <class Measure>
  float raise(float low, float high, double wanted, const Measure& measure) const {
    // Maps a float's bits to an integer of the same order, and back.
    const auto flip = [](std::int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
    const auto floor_at = [&](Index rank) {
      return std::bit_cast<float>(flip(static_cast<std::int32_t>(rank)));
    };
    Index good = flip(std::bit_cast<std::int32_t>(low));
    Index bad = Index{flip(std::bit_cast<std::int32_t>(high))} + 1;
    while (bad - good > 1) {
      const Index middle = (good + bad) / 2;
      (total(floor_at(middle), measure, wanted) >= wanted ? good : bad) = middle;
    }
    return floor_at(good);
  }

  const float* const logits_;
  const Index count_, blocks_;
  const Scratch<float> peaks_;
};
