// A mixture of experts. Each expert processes all rows routed to it in one product. A row sums its
// experts in index order, so its result is bit-identical in any batch.

struct Choice {
  Index expert;
  float weight;
};

// Ties go to the lower index. It overwrites the logits.
inline void choose_experts(const MixtureWeights& weights, float* logits, Choice* chosen) {
  const auto [top, sigmoid, normalized, cap] = weights.routing;
  const Index experts = std::ssize(weights.experts);
  const std::vector<float>& bias = weights.selection_bias;
  // Without a bias the logits give the order, also where their sigmoids round alike.
  const bool sigmoid_first = !bias.empty();
  for_vectors(experts, [&](Index i, auto n) {
    const Vec logit = cap > 0 ? tanh(load(logits + i, n) / cap) * cap : load(logits + i, n);
    store(logits + i, sigmoid_first ? gate_value(GateFunction::kSigmoid, logit) : logit, n);
  });
  const auto rank = [&](Index e) { return sigmoid_first ? logits[e] + bias[e] : logits[e]; };
  for (Index i = 0; i < top; ++i) {
    Index best = -1;
    for (Index e = 0; e < experts; ++e) {
      const auto is_expert_e = [e](Choice choice) { return choice.expert == e; };
      if ((best < 0 || rank(e) > rank(best)) && std::none_of(chosen, chosen + i, is_expert_e))
        best = e;
    }
    chosen[i] = {best, logits[best]};
  }
  const float largest = chosen[0].weight;
  float sum = 0;
  for (auto& [_, weight] : std::span(chosen, top)) {
    if (!sigmoid_first) weight = sigmoid ? 1 / (1 + std::exp(-weight)) : std::exp(weight - largest);
    sum += weight;
  }
  if (!normalized) return;
  for (Choice& choice : std::span(chosen, top)) choice.weight /= sum;
}

template <class T>
void run_experts(const Threads& threads, const MixtureWeights& weights, Rows x, Rows into) {
  const Index experts = std::ssize(weights.experts), top = weights.routing.top;
  const Scratch<float> logits(x.count * experts), totals(x.count * x.width);
  const Scratch<Choice> choices(x.count * top);
  project_into(threads, Inputs<T>(threads, x, weights.before_router), *weights.router,
               {logits.at(0), x.count, experts});
  for_rows(threads, x.count, [&](Index row) {
    choose_experts(weights, logits.at(row * experts), choices.at(row * top));
    std::fill_n(totals.at(row * x.width), x.width, 0.0f);
  });
  std::vector<std::vector<Index>> choices_by_expert(experts);
  for (Index i = 0; i < x.count * top; ++i) choices_by_expert[choices.at(i)->expert].push_back(i);

  const Inputs<T> normalized(threads, x, weights.before);
  for (Index e = 0; e < experts; ++e) {
    const std::vector<Index>& routed = choices_by_expert[e];
    if (routed.empty()) continue;
    const FeedForwardWeights& expert = *weights.experts[e];
    const Inputs<T> inputs(std::ssize(routed), x.width),
        hidden(std::ssize(routed), expert.down->inputs);
    for_rows(threads, inputs.rows,
             [&](Index r) { std::copy_n(normalized[routed[r] / top], x.width, inputs[r]); });
    project_hidden(threads, expert, inputs, hidden, {});
    const float gain = weights.gains.empty() ? 1 : weights.gains[e];
    project(threads, hidden, *expert.down, nullptr, [&](Index r, Index i, auto n, Vec y, Vec) {
      float* total = totals.at(routed[r] / top * x.width + i);
      store(total, fma(y, splat(choices.at(routed[r])->weight * gain), load(total, n)), n);
    });
  }
  add_rows(threads, {totals.at(0), x.count, x.width}, weights.after, into);
}
