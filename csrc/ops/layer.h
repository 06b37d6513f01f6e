// The three operations of a decoder layer. The residual stream stays in float32; values are rounded
// only on their way into a product or the cache.

// Normalises and rotates one head of a query or key.
template <class Out>
void place_head(const Norm& norm, const Batch& batch, Index row, const float* x, Out* out,
                Index size) {
  const Index pairs = batch.rotary_pairs;
  if (pairs == 0) return normalize(norm, x, out, size);
  alignas(64) float head[kMaxHeadSize];
  normalize(norm, x, head, size);
  const float* rotation = &batch.rotation[row * 2 * pairs];
  for_vectors(pairs, [&](Index i, auto n) {
    const Vec cos = load(rotation + i, n), sin = load(rotation + pairs + i, n);
    const Vec low = load(head + i, n), high = load(head + pairs + i, n);
    store(out + i, fma(low, cos, -high * sin), n);
    store(out + pairs + i, fma(high, cos, low * sin), n);
  });
}

template <class T>
void add_projection(int threads, const Inputs<T>& inputs, const Matrix& matrix, const Norm& after,
                    Rows x) {
  const Scratch<float> buffer(x.count * x.width);
  const Rows y{buffer.at(0), x.count, x.width};
  project_into(threads, inputs, matrix, y);
  for_rows(threads, x.count, [&](Index row) {
    float *const from = y[row], *const to = x[row];
    normalize(after, from, from, x.width);
    for_vectors(x.width,
                [&](Index i, auto n) { store(to + i, load(to + i, n) + load(from + i, n), n); });
  });
}

template <class T>
void run_keys(int threads, const KeyWeights& weights, Rows x, const Pages& pages,
              const Batch& batch) {
  const Index width = weights.key->outputs, size = pages.head_size;
  const Inputs<T> inputs(threads, x, weights.before, *weights.key);
  const Scratch<float> keys(x.count * width);
  const Scratch<T> values(x.count * width);
  project(threads, inputs, *weights.key, weights.value,
          [&](Index row, Index i, auto n, Vec key, Vec value) {
            store(keys.at(row * width + i), key, n);
            store(values.at(row * width + i), value, n);
          });
  write_pages<T>(threads, pages, batch, [&](Index row, Index head, T* key, T* value) {
    place_head(weights.per_head, batch, row, keys.at(row * width + head * size), key, size);
    std::copy_n(values.at(row * width + head * size), size, value);
  });
}

template <class T>
void run_attention(int threads, const AttentionWeights& weights, Rows x, const Pages& pages,
                   const Batch& batch) {
  const Index width = weights.query->outputs, size = pages.head_size;
  const Inputs<T> inputs(threads, x, weights.before, *weights.query);
  const Scratch<float> buffer(x.count * width);
  const Rows queries{buffer.at(0), x.count, width};
  project_into(threads, inputs, *weights.query, queries);
  const Inputs<T> attended(x.count, *weights.output);
  attend_batch<T>(
      threads, pages, batch, weights.scoring, width / size,
      [&](const Batch& turned, Index row, Index head, auto* query) {
        place_head(weights.per_head, turned, row, queries[row] + head * size, query, size);
      },
      [&](Index row, Index head, const float* out, auto) {
        convert(out, attended[row] + head * size, size);
      });
  add_projection(threads, attended, *weights.output, weights.after, x);
}

template <class T>
void run_feed_forward(int threads, const FeedForwardWeights& weights, Rows x) {
  const Inputs<T> inputs(threads, x, weights.before, *weights.up);
  const Inputs<T> hidden(x.count, *weights.down);
  const Activation activation = weights.activation;
  const bool gated = weights.gate != nullptr;
  project(threads, inputs, *weights.up, weights.gate,
          [&hidden, activation, gated](Index row, Index i, auto n, Vec up, Vec gate) {
            const Vec y = activate(activation, gated ? gate : up);
            store(hidden[row] + i, gated ? y * up : y, n);
          });
  add_projection(threads, hidden, *weights.down, weights.after, x);
}
