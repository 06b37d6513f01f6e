// Chooses each row's next token from its logits, without sorting them.

// The request's options that this kernel reads, by their names in SamplingParams.
struct SamplingSettings {
  explicit SamplingSettings(const std::map<std::string, double>& options)
      : temperature(static_cast<float>(options.at("temperature"))),
        repetition_penalty(static_cast<float>(options.at("repetition_penalty"))),
        top_k(options.at("top_k")),
        top_p(options.at("top_p")),
        min_p(options.at("min_p")),
        presence_penalty(options.at("presence_penalty")),
        frequency_penalty(options.at("frequency_penalty")) {}

  float temperature, repetition_penalty;
  double top_k, top_p, min_p, presence_penalty, frequency_penalty;
};

// A token's random bits, for one token or a vector of them. reference/sampling.py has the method.
template <class Tokens>
SASH_INLINE Tokens noise_bits(Tokens x, std::uint32_t seed) {
  for (int round = 0; round < 2; ++round) {
    x = round ? x ^ seed : x + seed;
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    x ^= x >> 16;
  }
  return x;
}

// Top-k, top-p and min-p each keep the logits at or above a threshold; the first two find it by
// bisection. Blocks whose maximum is below it are dropped, which for a trained model is nearly all.
class RowSampler {
  static constexpr Index kBlock = 256;

 public:
  struct Block {
    float largest;
    std::int32_t first;
  };

  static Index blocks_in(Index count) { return ceil_div(count, kBlock); }

  // `blocks` is space for blocks_in(count), which `scan` must fill before `draw`.
  RowSampler(const float* logits, Index count, Block* blocks)
      : logits_(logits), count_(count), blocks_(blocks, blocks_in(count)) {}

  void scan(Index part, Index parts) const {
    for (Index b = blocks_in(count_) * part / parts; b < blocks_in(count_) * (part + 1) / parts;
         ++b) {
      blocks_[b].first = b * kBlock;
      blocks_[b].largest = largest_of(logits_ + b * kBlock, size_of(blocks_[b]));
    }
  }

  Index draw(const SamplingSettings& filters, std::uint32_t seed) {
    Block top = blocks_[0];
    for (const Block block : blocks_) top = block.largest > top.largest ? block : top;
    const float* start = logits_ + top.first;
    Index chosen = std::max_element(start, start + size_of(top)) - logits_;
    const float largest = logits_[chosen];
    if (filters.temperature == 0 || largest == -kInfinity) return chosen;

    const float to_exponent = std::min(kLog2E / filters.temperature, 1e30f);
    const auto one = [&](Vec) { return splat(1); };
    const auto weight = [=](Vec logit) { return exp2((logit - largest) * to_exponent); };
    float threshold = std::numeric_limits<float>::lowest();
    if (filters.top_k > 0) threshold = find_threshold(threshold, largest, filters.top_k, one);
    if (filters.top_p < 1) {
      threshold =
          find_threshold(threshold, largest, filters.top_p * total(threshold, weight), weight);
    }
    if (filters.min_p > 0) {
      threshold =
          std::max<float>(threshold, largest + filters.temperature * std::log(filters.min_p));
    }
    drop_below(threshold);

    // The Gumbel-max trick as a race: the token with the most weight for its random wait wins. A
    // wait is at least its uniform number, so few tokens need the logarithm to be ruled out. That
    // test rounds its 2^-31 down, so as never to rule out the winner.
    const auto wait_of = [&](Index token) {
      return -std::log1p((noise_bits(std::uint32_t(token), seed) + 0.5) * -0x1p-32);
    };
    double best = 1 / wait_of(chosen);
    for (const Block block : blocks_) {
      for_vectors(size_of(block), [&](Index i, auto n) {
        const Index first = block.first + i;
        const Vec logit = first_lanes(load(logits_ + first, n), n, -kInfinity);
        const Vec weights = logit >= threshold ? weight(logit) : 0;
        const Bits tokens =
            Bits(__builtin_convertvector(lane_numbers(), Ints)) + std::uint32_t(first);
        const Vec bits = __builtin_convertvector(Ints(noise_bits(tokens, seed) >> 1), Vec);
        const Vec leads = weights - bits * static_cast<float>(best * 0x1.fffp-32);
        if (!(max_lanes(leads) > 0)) return;
        for (Index lane = 0; lane < n; ++lane) {
          const double speed = leads[lane] > 0 ? weights[lane] / wait_of(first + lane) : 0;
          if (speed > best) best = speed, chosen = first + lane;
        }
      });
    }
    return chosen;
  }

 private:
  Index size_of(Block block) const { return std::min(kBlock, count_ - block.first); }

  void drop_below(float threshold) {
    Index kept = 0;
    for (const Block block : blocks_) {
      blocks_[kept] = block;
      kept += block.largest >= threshold;
    }
    blocks_ = blocks_.first(kept);
  }

  // Sums `measure` over the logits at or above `threshold`. Stops once the sum reaches `enough`.
  template <class Measure>
  double total(float threshold, const Measure& measure, double enough = kInfinity) const {
    double total = 0;
    for (const Block block : blocks_) {
      if (block.largest < threshold) continue;
      Vec sum{};
      for_vectors(size_of(block), [&](Index i, auto n) {
        const Vec logit = first_lanes(load(logits_ + block.first + i, n), n, -kInfinity);
        sum += logit >= threshold ? measure(logit) : 0;
      });
      if ((total += sum_lanes(sum)) >= enough) break;
    }
    return total;
  }

  // The highest threshold in [low, high] whose total is still at least `wanted`.
  template <class Measure>
  float find_threshold(float low, float high, double wanted, const Measure& measure) {
    // Maps a float's bits to an integer of the same order, and back.
    const auto flip = [](std::int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
    const auto threshold_at = [&](Index rank) {
      return std::bit_cast<float>(flip(static_cast<std::int32_t>(rank)));
    };
    Index good = flip(std::bit_cast<std::int32_t>(low));
    Index bad = Index{flip(std::bit_cast<std::int32_t>(high))} + 1;
    while (bad - good > 1) {
      const Index middle = (good + bad) / 2;
      (total(threshold_at(middle), measure, wanted) >= wanted ? good : bad) = middle;
      if (good == middle) drop_below(threshold_at(good));
    }
    return threshold_at(good);
  }

  const float* const logits_;
  const Index count_;
  std::span<Block> blocks_;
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

// A row is drawn by one task, so its token depends neither on the other rows nor on the thread
// count.
inline void sample_rows(const Threads& threads, Rows logits, std::span<const Draw> draws,
                        Index* tokens) {
  std::vector<SamplingSettings> settings;
  for (const Draw& draw : draws) settings.emplace_back(draw.settings);
  const Index width = logits.width, blocks = RowSampler::blocks_in(width),
              count = std::ssize(draws);
  const Scratch<float> copies(threads.count * width);
  const Scratch<RowSampler::Block> maxima(count * blocks);
  // Few rows leave threads idle, which can share the one pass that reads a whole row.
  const Index parts = std::min(threads.count / count, blocks / 64);
  const auto is_shared = [&](const Draw& draw) { return parts > 1 && !changes_logits(draw); };
  parallel_for(threads, parts > 1 ? count * parts : 0, [&](Index task, int) {
    const Index i = task / parts;
    if (is_shared(draws[i]))
      RowSampler(logits[draws[i].row], width, maxima.at(i * blocks)).scan(task % parts, parts);
  });
  parallel_for(threads, count, [&](Index task, int worker) {
    const Draw& draw = draws[task];
    const float* row = logits[draw.row];
    if (changes_logits(draw)) {
      float* const copy = copies.at(worker * width);
      std::copy_n(row, width, copy);
      adjust(copy, width, draw, settings[task]);
      row = copy;
    }
    RowSampler sampler(row, width, maxima.at(task * blocks));
    if (!is_shared(draw)) sampler.scan(0, 1);
    tokens[task] = sampler.draw(settings[task], draw.seed);
  });
}
