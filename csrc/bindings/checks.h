// Shapes are validated in the bindings, because the kernels do not check them.
#pragma once

#include "bindings/arrays.h"

namespace sash {

inline void check_norm(const Norm& norm, Index width) {
  require((norm.gain.empty() || std::ssize(norm.gain) == width) &&
              (norm.bias.empty() || std::ssize(norm.bias) == width),
          "a norm has the wrong width");
}

inline void check_matrix(const Matrix& matrix, DType dtype, Index outputs, Index inputs) {
  require(matrix.dtype == dtype && matrix.outputs == outputs && matrix.inputs == inputs,
          "a matrix has the wrong shape or type");
}

inline void check_queries(const Pages& pages, const Batch& batch, const Scoring& scoring,
                          Index heads) {
  require(heads > 0 && heads % pages.heads == 0, "the query heads do not form groups");
  require(scoring.sinks.empty() || std::ssize(scoring.sinks) == heads, "one sink for each head");
  require(batch.rows * heads <= UINT32_MAX, "too many queries for one call");
  batch.check(pages, true);
}

// A QK norm may cover one head, or all heads together.
inline void check_heads(const Matrix& matrix, const Norm& norm, Index heads, const Pages& pages) {
  require(pages.dtype == matrix.dtype || pages.dtype == DType::kInt8,
          "the pages have another type");
  require(matrix.outputs == heads * pages.head_size, "a matrix does not match the pages");
  check_norm(norm, std::ssize(norm.gain) == pages.head_size ? pages.head_size : matrix.outputs);
}

inline void check_keys(const KeyWeights& weights, Rows x, const Pages& pages, const Batch& batch) {
  require(x.count == batch.rows, "the rows do not match the batch");
  check_heads(*weights.key, weights.key_norm, pages.heads, pages);
  check_norm(weights.value_norm, pages.head_size);
  batch.check(pages, false);
}

inline void check_attention(const AttentionWeights& weights, Rows x, const Pages& pages,
                            const Batch& batch) {
  const Matrix& query = *weights.query;
  const Index heads = query.outputs / pages.head_size;
  require(x.count == batch.rows, "the rows do not match the batch");
  check_heads(query, weights.query_norm, heads, pages);
  if (const Matrix* gate = weights.gate) {
    check_matrix(*gate, query.dtype, gate->outputs == heads ? heads : query.outputs, x.width);
  }
  check_queries(pages, batch, weights.scoring, heads);
}

}  // namespace sash
