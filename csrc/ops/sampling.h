// Chooses each row's next token from its logits, without sorting them.

// The request's options that this kernel reads, by their names in SamplingParams.
struct SamplingSettings {
  explicit SamplingSettings(const std::map<std::string, double>& given)
      : temperature(static_cast<float>(given.at("temperature"))),
        repetition_penalty(static_cast<float>(given.at("repetition_penalty"))),
        top_k(given.at("top_k")),
        top_p(given.at("top_p")),
        min_p(given.at("min_p")),
        presence_penalty(given.at("presence_penalty")),
        frequency_penalty(given.at("frequency_penalty")) {}

  float temperature, repetition_penalty;
  double top_k, top_p, min_p, presence_penalty, frequency_penalty;
};

// Every filter keeps the logits above some floor, which is found by bisection. Blocks whose largest
// logit is under the floor are skipped, and for a trained model that is nearly all of them.
class RowSampler {
  static constexpr Index kBlock = 256;

 public:
  static Index blocks_in(Index count) { return ceil_div(count, kBlock); }

  // `peaks` has room for the largest logit of each block.
  RowSampler(const float* logits, Index count, float* peaks)
      : logits_(logits), count_(count), blocks_(blocks_in(count)), peaks_(peaks) {}

  Index draw(const SamplingSettings& filters, double uniform) {
    for (Index b = 0; b < blocks_; ++b) peaks_[b] = largest_of(logits_ + b * kBlock, size_of(b));
    const Index best_block = std::max_element(peaks_, peaks_ + blocks_) - peaks_;
    const float* start = logits_ + best_block * kBlock;
    const Index best = std::max_element(start, start + size_of(best_block)) - logits_;
    if (filters.temperature == 0 || logits_[best] == -kInfinity) return best;

    const float largest = logits_[best];
    const float to_exponent = std::min(kLog2E / filters.temperature, 1e30f);
    const auto one = [&](Vec) { return splat(1); };
    const auto weight = [=](Vec logit) { return exp2((logit - largest) * to_exponent); };
    float floor = std::numeric_limits<float>::lowest();
    if (filters.top_k > 0) floor = raise(floor, largest, filters.top_k, one);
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
    if (peaks_[block] < floor) return 0;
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
  float* const peaks_;
};

inline bool changes_logits(const Draw& draw) {
  return !(draw.seen.empty() && draw.repeated.empty() && draw.biased.empty() &&
           draw.suppressed.empty() && draw.allowed.empty());
}

// Applies the penalties, then the biases, then the masks.
inline void adjust(float* logits, Index count, const Draw& draw, const SamplingSettings& settings) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  for (const Index token : draw.seen) {
    const float logit = logits[token], penalty = settings.repetition_penalty;
    const float penalized = logit > 0 ? logit / penalty : logit * penalty;
    logits[token] = std::isnan(penalized) ? 0 : std::clamp(penalized, -kLargest, kLargest);
  }
  for (std::size_t i = 0; i < draw.repeated.size(); ++i) {
    logits[draw.repeated[i]] -= static_cast<float>(settings.presence_penalty +
                                                   settings.frequency_penalty * draw.repeats[i]);
  }
  for (std::size_t i = 0; i < draw.biased.size(); ++i) logits[draw.biased[i]] += draw.biases[i];
  for (const Index token : draw.suppressed) logits[token] = -kInfinity;
  if (draw.allowed.empty()) return;
  for (Index first = 0; first < count; first += 8) {
    const unsigned bits = draw.allowed[first / 8];
    if (bits == 0xff) continue;
    for (Index i = first; i < std::min(first + 8, count); ++i) {
      logits[i] = bits >> (i - first) & 1 ? logits[i] : -kInfinity;
    }
  }
}

// A row is one task, so its token depends neither on the other rows nor on the thread count.
inline void sample_rows(int threads, Rows logits, std::span<const Draw> draws, Index* tokens) {
  std::vector<SamplingSettings> settings;
  for (const Draw& draw : draws) settings.emplace_back(draw.settings);
  const Index width = logits.width, per_worker = width + RowSampler::blocks_in(width);
  const Scratch<float> scratch(threads * per_worker);
  parallel_for(threads, std::ssize(draws), [&](Index task, int worker) {
    const Draw& draw = draws[task];
    float* const copy = scratch.at(worker * per_worker);
    const float* row = logits[draw.row];
    if (changes_logits(draw)) {
      std::copy_n(row, width, copy);
      adjust(copy, width, draw, settings[task]);
      row = copy;
    }
    tokens[task] = RowSampler(row, width, copy + width).draw(settings[task], draw.uniform);
  });
}
