// A path is the code of ops/ compiled for one instruction set. It has two halves, which paths
// share: the integer product of quantized weights, and all other operations.
#pragma once

#include <vector>

#include "records.h"
#include "threads.h"

namespace sash {

// One path's operations for one stored type. interface.py and program.py in sash/kernels state
// their contracts, and the bindings have checked every shape.
struct Operations {
  virtual void write(const Threads&, const Pages&, const Batch&, Heads keys,
                     Heads values) const = 0;
  virtual void attend(const Threads&, const Pages&, const PlainKeys*, const Batch&, const Scoring&,
                      Heads queries, Heads out, float* log_sum_exp) const = 0;
  virtual void attend_backward(const Threads&, const BackwardInputs&, const Batch&, const Scoring&,
                               const Gradients&) const = 0;
  virtual void pack(const Threads&, const Matrix&, Slab) const = 0;
  virtual void embed(const Threads&, const Matrix&, const std::vector<Index>& tokens,
                     Rows out) const = 0;
  virtual void store_keys(const Threads&, const KeyWeights&, Rows x, const Pages&,
                          const Batch&) const = 0;
  // With `keys`, whose norm must be the same, it first stores those of the same rows.
  virtual void add_attention(const Threads&, const AttentionWeights&, const KeyWeights* keys,
                             Rows x, const Pages&, const Batch&) const = 0;
  virtual void add_feed_forward(const Threads&, const FeedForwardWeights&, Rows x, Rows into,
                                Rows factors) const = 0;
  virtual void add_experts(const Threads&, const MixtureWeights&, Rows x, Rows into) const = 0;
  virtual void linear(const Threads&, const Matrix&, Rows x, Rows out) const = 0;
  virtual void scale(const Threads&, float factor, Rows x) const = 0;
  virtual void normalize_rows(const Threads&, const Norm&, Rows x) const = 0;
  virtual void add_normalized(const Threads&, const Norm&, Rows x, Rows into) const = 0;
  virtual void head(const Threads&, const HeadWeights&, Rows x, Rows logits,
                    float* log_sum_exp) const = 0;
  virtual void sample(const Threads&, Rows logits, std::span<const Draw>, Index* tokens) const = 0;

 protected:
  ~Operations() = default;
};

// Rows in the form that quantized matrices of one format multiply. They hold scratch memory.
struct QuantizedRows {
  virtual ~QuantizedRows() = default;
  // Rounds the columns from `first` on, which starts a group.
  virtual void set(Index row, Index first, Index count, const float* x) const = 0;
  virtual void set(Index row, Index first, Index count, const BFloat16* x) const = 0;
  virtual void multiply(const Matrix&, const OutputBlock&) const = 0;
};

struct IntegerProduct {
  std::unique_ptr<QuantizedRows> (*rows)(Index count, const Matrix& like);
  void (*dequantize_row)(const Matrix&, Index output, float* out);
};

struct Path {
  const char* name;
  bool (*runs_here)();
  const Operations& (*operations)(DType);
  const IntegerProduct* integer_product;
};

// Whether several streams are read faster with prefetches kilobytes ahead. They are on Zen 5, and
// on Zen 3 and Zen 4 they are slower.
bool gains_from_far_prefetch();

// Every path of this build, in order of preference.
const std::vector<Path>& paths();

}  // namespace sash
