// A mixture of experts. Rows are sorted by expert, and all experts then run in two parallel loops.
// A row sums its experts in index order, so its result is bit-identical in any batch.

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

// The choices of all rows, in order of expert and then of row.
struct Routes {
  struct Expert {
    Index index, first, count;  // it takes `count` of `choices`, from `first` on
  };

  Routes(std::span<const Choice> by_row, Index expert_count) : choices(by_row.size()) {
    std::vector<Index> next(expert_count);
    for (const Choice choice : by_row) ++next[choice.expert];
    for (Index e = 0, first = 0; e < expert_count; ++e) {
      if (next[e]) experts.push_back({e, first, next[e]});
      first += std::exchange(next[e], first);
    }
    for (Index i = 0; i < std::ssize(by_row); ++i) choices[next[by_row[i].expert]++] = i;
  }

  std::vector<Index> choices;   // indices into `by_row`
  std::vector<Expert> experts;  // those that some row chose
};

template <class T>
void project_up(const Threads& threads, const MixtureWeights& weights, const Routes& routes, Rows x,
                const Inputs<T>& hidden) {
  const Inputs<T> normalized(threads, x, weights.before), inputs(hidden.rows, x.width);
  for_rows(threads, inputs.rows, [&](Index r) {
    std::copy_n(normalized[routes.choices[r] / weights.routing.top], x.width, inputs[r]);
  });
  const FeedForwardWeights& any = weights.experts[0];
  const Operands<T> operands(threads, inputs, *any.up);
  const Projector<T> projector(threads, operands, *any.up, any.gate);
  const Grid grid(1, any.up->outputs, ceil_div(threads.count, std::ssize(routes.experts)));
  parallel_for(threads, std::ssize(routes.experts) * grid.tasks(), [&](Index task, int worker) {
    const auto [index, first, count] = routes.experts[task / grid.tasks()];
    const Region columns = grid[task % grid.tasks()];
    const FeedForwardWeights& expert = weights.experts[index];
    projector.run(worker, *expert.up, expert.gate,
                  {first, count, columns.first_output, columns.outputs},
                  activator(expert, hidden, {}));
  });
}

template <class T>
void run_experts(const Threads& threads, const MixtureWeights& weights, Rows x, Rows into) {
  const Index experts = std::ssize(weights.experts), top = weights.routing.top;
  const Scratch<float> logits(x.count * experts), totals(x.count * x.width);
  const Scratch<Choice> choices(x.count * top);
  project_into(threads, Normalized<T>(threads, x, weights.before_router, *weights.router).operands,
               *weights.router, {logits.at(0), x.count, experts});
  for_rows(threads, x.count, [&](Index row) {
    choose_experts(weights, logits.at(row * experts), choices.at(row * top));
    std::fill_n(totals.at(row * x.width), x.width, 0.0f);
  });
  const Routes routes({choices.at(0), choices.at(x.count * top)}, experts);
  const Matrix& any_down = *weights.experts[0].down;
  const Inputs<T> hidden(x.count * top, any_down.inputs);
  project_up(threads, weights, routes, x, hidden);

  // A task takes its outputs through every expert, so that their order is fixed.
  const Operands<T> operands(threads, hidden, any_down);
  const Projector<T> projector(threads, operands, any_down, nullptr);
  const Grid grid(1, x.width, threads.count);
  parallel_for(threads, grid.tasks(), [&](Index task, int worker) {
    const Region columns = grid[task];
    for (const auto [index, first, count] : routes.experts) {
      const float gain = weights.gains.empty() ? 1 : weights.gains[index];
      const auto add = [&](Index r, Index i, auto n, Vec y, Vec) {
        const Index choice = routes.choices[r];
        float* total = totals.at(choice / top * x.width + i);
        store(total, fma(y, splat(choices.at(choice)->weight * gain), load(total, n)), n);
      };
      projector.run(worker, *weights.experts[index].down, nullptr,
                    {first, count, columns.first_output, columns.outputs}, add);
    }
  });
  add_rows(threads, {totals.at(0), x.count, x.width}, weights.after, into);
}
