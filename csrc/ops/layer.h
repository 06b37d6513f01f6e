// The operations of a decoder layer. The residual stream stays in float32; values are rounded
// only on their way into a product or the cache.

// Applies a QK norm that covers all heads. A per-head norm is left to normalize_and_rotate.
inline void normalize_across_heads(const Threads& threads, const Norm& norm, Rows x, Index size) {
  if (std::ssize(norm.gain) <= size) return;
  for_rows(threads, x.count, [&](Index row) { normalize(norm, x[row], x[row], x.width); });
}

// Applies the QK norm, if it is per-head, and then RoPE to one query or key head.
template <class Out>
void normalize_and_rotate(const Norm& norm, const Batch& batch, Index row, const float* x, Out* out,
                          Index size) {
  static const Norm kNone;
  const Norm& head_norm = std::ssize(norm.gain) == size ? norm : kNone;
  const Index pairs = batch.rotary_pairs;
  if (pairs == 0) return normalize(head_norm, x, out, size);
  alignas(64) float head[kMaxHeadSize];
  normalize(head_norm, x, head, size);
  const float* rotation = &batch.rotation[row * 2 * pairs];
  for_vectors(pairs, [&](Index i, auto n) {
    const Vec cos = load(rotation + i, n), sin = load(rotation + pairs + i, n);
    const Vec low = load(head + i, n), high = load(head + pairs + i, n);
    store(out + i, fma(low, cos, -high * sin), n);
    store(out + pairs + i, fma(high, cos, low * sin), n);
  });
}

// into += norm(y). Overwrites `y`.
inline void add_rows(const Threads& threads, Rows y, const Norm& norm, Rows into) {
  for_rows(threads, y.count, [&](Index row) {
    float *const from = y[row], *const to = into[row];
    normalize(norm, from, from, y.width);
    for_vectors(y.width,
                [&](Index i, auto n) { store(to + i, load(to + i, n) + load(from + i, n), n); });
  });
}

template <class T>
void add_projection(const Threads& threads, const Operands<T>& inputs, const Matrix& matrix,
                    const Norm& after, Rows x) {
  const Scratch<float> buffer(x.count * x.width);
  const Rows y{buffer.at(0), x.count, x.width};
  project_into(threads, inputs, matrix, y);
  add_rows(threads, y, after, x);
}

template <class T>
void run_keys(const Threads& threads, const KeyWeights& weights, const Operands<T>& inputs,
              const Pages& pages, const Batch& batch) {
  const Index width = weights.key->outputs, size = pages.head_size;
  const Scratch<float> keys(batch.rows * width), values(batch.rows * width);
  project(threads, inputs, *weights.key, weights.value,
          [&](Index row, Index i, auto n, Vec key, Vec value) {
            store(keys.at(row * width + i), key, n);
            store(values.at(row * width + i), value, n);
          });
  normalize_across_heads(threads, weights.key_norm, {keys.at(0), batch.rows, width}, size);
  const auto fill = [&](Index row, Index head, auto* key, auto* value) {
    normalize_and_rotate(weights.key_norm, batch, row, keys.at(row * width + head * size), key,
                         size);
    normalize(weights.value_norm, values.at(row * width + head * size), value, size);
  };
  if (pages.dtype == DType::kInt8) return write_pages<std::int8_t>(threads, pages, batch, fill);
  write_pages<T>(threads, pages, batch, fill);
}

void scale_rows(const Threads& threads, Rows x, const auto& factor_of) {
  for_rows(threads, x.count, [&](Index row) {
    const float factor = factor_of(row);
    for_vectors(x.width,
                [&](Index i, auto n) { store(x[row] + i, load(x[row] + i, n) * factor, n); });
  });
}

inline void grow_queries(const Threads& threads, QueryGrowth growth, const Batch& batch, Rows x) {
  scale_rows(threads, x, [&](Index row) {
    return static_cast<float>(1 + growth.rate *
                                      std::log1p((batch.bounds[row].end - 1) / growth.period));
  });
}

template <class T>
void run_attention(const Threads& threads, const AttentionWeights& weights, const KeyWeights* keys,
                   Rows x, const Pages& pages, const Batch& batch) {
  const Index width = weights.query->outputs, size = pages.head_size;
  const Normalized<T> normalized(threads, x, weights.before, *weights.query);
  const Operands<T>& inputs = normalized.operands;
  if (keys) run_keys(threads, *keys, inputs, pages, batch);
  const Scratch<float> buffer(x.count * width);
  const Rows queries{buffer.at(0), x.count, width};
  project_into(threads, inputs, *weights.query, queries);
  if (weights.growth.rate) grow_queries(threads, weights.growth, batch, queries);
  normalize_across_heads(threads, weights.query_norm, queries, size);
  const Inputs<T> attended(x.count, width);
  const Index gate_width = weights.gate ? weights.gate->outputs : 0;
  const Scratch<float> gates(x.count * gate_width);
  if (weights.gate) {
    project(threads, inputs, *weights.gate, nullptr, [&](Index row, Index i, auto n, Vec y, Vec) {
      store(gates.at(row * gate_width + i), gate_value(weights.gate_function, y), n);
    });
  }
  const auto load_query = [&](const Batch& rope_batch, Index row, Index head, auto* query) {
    normalize_and_rotate(weights.query_norm, rope_batch, row, queries[row] + head * size, query,
                         size);
  };
  const auto store_result = [&](Index row, Index head, const float* out, auto) {
    if (!weights.gate) return convert(out, attended[row] + head * size, size);
    const float* gate = gates.at(row * gate_width);
    for_vectors(size, [&](Index i, auto n) {
      const Vec factor = gate_width == width ? load(gate + head * size + i, n) : splat(gate[head]);
      store(attended[row] + head * size + i, load(out + i, n) * factor, n);
    });
  };
  if (pages.dtype == DType::kInt8) {
    attend_batch<std::int8_t>(threads, pages, batch, weights.scoring, width / size, load_query,
                              store_result);
  } else {
    attend_batch<T>(threads, pages, batch, weights.scoring, width / size, load_query, store_result);
  }
  add_projection(threads, Operands<T>(threads, attended, *weights.output), *weights.output,
                 weights.after, x);
}

// Stores hidden = act(gate) * up. Without a gate, hidden = act(up), times `factors` if given.
template <class T>
auto activator(const FeedForwardWeights& weights, const Inputs<T>& hidden, Rows factors) {
  const Activation activation = weights.activation;
  const bool gated = weights.gate != nullptr;
  return [&hidden, activation, gated, factors](Index row, Index i, auto n, Vec up, Vec gate) {
    const Vec other = gated ? up : factors.data ? load(factors[row] + i, n) : splat(1);
    store(hidden[row] + i, activate(activation, gated ? gate : up, other), n);
  };
}

template <class T>
void run_feed_forward(const Threads& threads, const FeedForwardWeights& weights, Rows x, Rows into,
                      Rows factors) {
  const Normalized<T> normalized(threads, x, weights.before, *weights.up);
  const Inputs<T> hidden(x.count, weights.down->inputs);
  const Operands<T> for_down(hidden, *weights.down);
  project(threads, normalized.operands, *weights.up, weights.gate,
          activator(weights, hidden, factors), &for_down);
  add_projection(threads, for_down, *weights.down, weights.after, into);
}
