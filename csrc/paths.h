// A path is the operations of ops/ compiled for one instruction set.
#pragma once

#include <vector>

#include "records.h"

namespace sash {

// One path's operations for one stored type. sash/kernels/interface.py states their contracts, and
// the bindings have checked every shape.
struct Operations {
  virtual void write(int threads, const Pages&, const Batch&, Heads keys, Heads values) const = 0;
  virtual void attend(int threads, const Pages&, const Batch&, const Scoring&, Heads queries,
                      Heads out, float* log_sum_exp) const = 0;
  virtual void attend_backward(int threads, const BackwardInputs&, const Batch&, const Scoring&,
                               const Gradients&) const = 0;
  virtual void pack(int threads, const Matrix&, Index first_output, const void* rows,
                    Index count) const = 0;
  virtual void embed(const Matrix&, const std::vector<Index>& tokens, Rows out) const = 0;
  virtual void store_keys(int threads, const KeyWeights&, Rows x, const Pages&,
                          const Batch&) const = 0;
  virtual void add_attention(int threads, const AttentionWeights&, Rows x, const Pages&,
                             const Batch&) const = 0;
  virtual void add_feed_forward(int threads, const FeedForwardWeights&, Rows x, Rows into,
                                Rows factors) const = 0;
  virtual void add_experts(int threads, const MixtureWeights&, Rows x, Rows into) const = 0;
  virtual void linear(int threads, const Matrix&, Rows x, Rows out) const = 0;
  virtual void add_normalized(int threads, const Norm&, Rows x, Rows into) const = 0;
  virtual void head(int threads, const HeadWeights&, Rows x, Rows logits,
                    float* log_sum_exp) const = 0;
  virtual void sample(int threads, Rows logits, std::span<const Draw>, Index* tokens) const = 0;

 protected:
  ~Operations() = default;
};

struct Path {
  const char* name;
  bool (*runs_here)();
  const Operations& (*operations)(DType);
};

// Every path of this build, in order of preference.
const std::vector<Path>& paths();

}  // namespace sash
