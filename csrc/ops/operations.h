// Gathers the operations into a path. Included last, inside the path's namespace.

// clang-format off
#include "ops/quantize_weights.h"
#include "ops/pack.h"
#include "ops/pack_plain.h"
#include "ops/softmax.h"
#include "ops/attention_strip.h"
#include "ops/attention.h"
#include "ops/backward.h"
#include "ops/project.h"
#include "ops/layer.h"
#include "ops/experts.h"
#include "ops/logits.h"
#include "ops/sampling.h"
// clang-format on

template <class T>
struct OperationsFor final : Operations {
  void write(const Threads& threads, const Pages& pages, const Batch& batch, Heads keys,
             Heads values) const override {
    write_pages<T>(threads, pages, batch, [&](Index row, Index head, T* key, T* value) {
      std::copy_n(keys.at<T>(row, head), pages.head_size, key);
      std::copy_n(values.at<T>(row, head), pages.head_size, value);
    });
  }
  void attend(const Threads& threads, const Pages& pages, const PlainKeys* plain,
              const Batch& batch, const Scoring& scoring, Heads queries, Heads out,
              float* log_sum_exp) const override {
    attend_batch<T>(
        threads, pages, batch, scoring, queries.heads,
        [&](const Batch&, Index row, Index head, auto* query) {
          convert(queries.at<T>(row, head), query, pages.head_size);
        },
        [&](Index row, Index head, const float* values, auto get_log_sum_exp) {
          convert(values, out.at<T>(row, head), pages.head_size);
          if (log_sum_exp) log_sum_exp[row * out.heads + head] = get_log_sum_exp();
        },
        plain);
  }
  void attend_backward(const Threads& threads, const BackwardInputs& inputs, const Batch& batch,
                       const Scoring& scoring, const Gradients& out) const override {
    Backward<T>(inputs, batch, scoring).run(threads, out);
  }
  void pack(const Threads& threads, const Matrix& matrix, Slab slab) const override {
    pack_rows<T>(threads, matrix, slab);
  }
  void embed(const Threads& threads, const Matrix& matrix, const std::vector<Index>& tokens,
             Rows out) const override {
    unpack_rows(threads, matrix, tokens, out);
  }
  void store_keys(const Threads& threads, const KeyWeights& weights, Rows x, const Pages& pages,
                  const Batch& batch) const override {
    run_keys<T>(threads, weights, Normalized<T>(threads, x, weights.before, *weights.key).operands,
                pages, batch);
  }
  void add_attention(const Threads& threads, const AttentionWeights& weights,
                     const KeyWeights* keys, Rows x, const Pages& pages,
                     const Batch& batch) const override {
    run_attention<T>(threads, weights, keys, x, pages, batch);
  }
  void add_feed_forward(const Threads& threads, const FeedForwardWeights& weights, Rows x,
                        Rows into, Rows factors) const override {
    run_feed_forward<T>(threads, weights, x, into, factors);
  }
  void add_experts(const Threads& threads, const MixtureWeights& weights, Rows x,
                   Rows into) const override {
    run_experts<T>(threads, weights, x, into);
  }
  void linear(const Threads& threads, const Matrix& matrix, Rows x, Rows out) const override {
    project_into(threads, Normalized<T>(threads, x, {}, matrix).operands, matrix, out);
  }
  void scale(const Threads& threads, float factor, Rows x) const override {
    scale_rows(threads, x, [=](Index) { return factor; });
  }
  void normalize_rows(const Threads& threads, const Norm& norm, Rows x) const override {
    for_rows(threads, x.count, [&](Index row) { normalize(norm, x[row], x[row], x.width); });
  }
  void add_normalized(const Threads& threads, const Norm& norm, Rows x, Rows into) const override {
    add_rows(threads, x, norm, into);
  }
  void head(const Threads& threads, const HeadWeights& weights, Rows x, Rows logits,
            float* log_sum_exp) const override {
    run_head<T>(threads, weights, x, logits, log_sum_exp);
  }
  void sample(const Threads& threads, Rows logits, std::span<const Draw> draws,
              Index* tokens) const override {
    sample_rows(threads, logits, draws, tokens);
  }
};

const Operations& operations(DType dtype) {
  static constexpr OperationsFor<float> kFloat32;
  static constexpr OperationsFor<BFloat16> kBFloat16;
  static constexpr OperationsFor<Float16> kFloat16;
  if (dtype == DType::kFloat32) return kFloat32;
  if (dtype == DType::kBFloat16) return kBFloat16;
  return kFloat16;
}
