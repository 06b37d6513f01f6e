// Online softmax: one query over one segment of keys, and the merge of segments.

// A softmax over some of a query's keys: the largest score, and the sum of the weights relative to
// it. The weighted values are kept beside it. A sum of 0 stands for no keys.
struct Partial {
  float max = -kInfinity, sum = 0;
};

class Softmax {
 public:
  // Scores stay unscaled, and the scale is folded into the base-2 exponent.
  explicit Softmax(const Scoring& scoring)
      : to_tanh_(scoring.softcap > 0 ? scoring.scale / scoring.softcap : 0),
        to_logit_(scoring.softcap > 0 ? scoring.softcap : scoring.scale),
        to_exponent_(to_logit_ * kLog2E) {}

  // A sink is a key that has a logit and no value.
  Partial sink(float logit) const { return {logit / to_logit_, 1}; }
  float log_sum_exp(Partial total) const { return total.max * to_logit_ + std::log(total.sum); }

  // Caps scores[begin, end), masks the rest of the two edge vectors, and returns the largest.
  SASH_INLINE float cap_and_mask(float* scores, Index begin, Index end) const {
    const Index first = round_down(begin, kLanes), last = round_down(end - 1, kLanes);
    if (to_tanh_ != 0) {
      for (Index i = first; i <= last; i += kLanes) {
        store(scores + i, tanh(load(scores + i) * to_tanh_));
      }
    }
    const Vec masked = splat(-kInfinity);
    store(scores + first,
          lane_numbers() < static_cast<float>(begin - first) ? masked : load(scores + first));
    Vec largest = first_lanes(load(scores + last), end - last, -kInfinity);
    store(scores + last, largest);
    for (Index i = first; i < last; i += kLanes) largest = max(largest, load(scores + i));
    return max_lanes(largest);
  }

  // Turns the output of cap_and_mask into unnormalised weights, and returns their sum. A key's lane
  // depends only on its position, so the summation order is the same in every call.
  template <class Operand>
  SASH_INLINE float exponentiate(const float* scores, Index begin, Index end, float largest,
                                 Operand* weights) const {
    const Vec to_exponent = splat(to_exponent_);
    Vec sum{};
    for (Index i = round_down(begin, kLanes); i < end; i += kLanes) {
      const Vec weight = exp2<Operand>((load(scores + i) - largest) * to_exponent);
      sum += weight;
      store(weights + i, weight);
    }
    return sum_lanes(sum);
  }

  // Adds the next segment to a running total. Into an empty total this is an exact copy, so a
  // segment may be computed on another thread and merged later, with a bit-identical result.
  SASH_INLINE void merge(Partial& total, float* total_values, Partial next, const float* values,
                         Index size) const {
    if (total.sum == 0) {
      total = next;
      for (Index i = 0; i < size; i += kLanes) store(total_values + i, load(values + i));
      return;
    }
    const Vec gap = splat(next.max - total.max), rises = max(Vec{}, gap);
    const Vec keep = exp2(rises * -to_exponent_), add = exp2((gap < 0 ? gap : 0) * to_exponent_);
    total = {std::max(total.max, next.max), total.sum * keep[0] + next.sum * add[0]};
    for (Index i = 0; i < size; i += kLanes) {
      store(total_values + i, fma(load(values + i), add, load(total_values + i) * keep));
    }
  }

 private:
  float to_tanh_, to_logit_, to_exponent_;
};
