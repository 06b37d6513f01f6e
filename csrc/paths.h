// A path is the operations of ops/ compiled for one instruction set.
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
  virtual void attend(const Threads&, const Pages&, const Batch&, const Scoring&, Heads queries,
                      Heads out, float* log_sum_exp) const = 0;
  virtual void attend_backward(const Threads&, const BackwardInputs&, const Batch&, const Scoring&,
                               const Gradients&) const = 0;
  virtual void pack(const Threads&, const Matrix&, Slab) const = 0;
  virtual void embed(const Matrix&, const std::vector<Index>& tokens, Rows out) const = 0;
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
  virtual void add_normalized(const Threads&, const Norm&, Rows x, Rows into) const = 0;
  virtual void head(const Threads&, const HeadWeights&, Rows x, Rows logits,
                    float* log_sum_exp) const = 0;
  virtual void sample(const Threads&, Rows logits, std::span<const Draw>, Index* tokens) const = 0;

 protected:
  ~Operations() = default;
};

struct Path {
  const char* name;
  bool (*runs_here)();
  const Operations& (*operations)(DType);
};

// Whether several streams are read faster with prefetches kilobytes ahead. They are on Zen 5, and
// on Zen 3 and Zen 4 they are slower.
bool gains_from_far_prefetch();

// Every path of this build, in order of preference.
const std::vector<Path>& paths();

}  // namespace sash
