// The plain records that the bindings hand to the kernels. None of them owns a tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "formats.h"

namespace sash {

using Index = std::int64_t;

enum class DType { kFloat32, kBFloat16, kFloat16, kInt8 };  // the last only for pages
enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};
template <class T>
constexpr DType kDType = std::is_same_v<T, float>      ? DType::kFloat32
                         : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                                       : DType::kFloat16;

constexpr Index ceil_div(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return ceil_div(n, step) * step; }
constexpr Index round_down(Index n, Index step) { return n / step * step; }

// The right-hand side of every product (weights, keys, values) is stored in panels of 16 columns,
// as [depth / pair][16][pair]. One step of depth is then one AVX-512 register or one AMX tile row,
// and the layout is the same on every path.
constexpr Index kPanel = 16;
template <class T>
constexpr Index kPair = std::is_same_v<T, BFloat16> ? 2 : 1;

template <class T>
constexpr Index panel_offset(Index depth, Index column) {
  return round_down(depth, kPair<T>) * kPanel + column * kPair<T> + depth % kPair<T>;
}

// Depths are padded with zeros to whole AMX tiles.
constexpr Index padded_depth(Index depth, DType dtype) {
  return round_up(depth, dtype == DType::kBFloat16 ? 32 : 16);
}

constexpr Index kPage = 64, kSegment = 256;  // positions
constexpr Index kPagesInSegment = kSegment / kPage;
constexpr Index kMaxHeadSize = 512;

// [rows, width] floats.
struct Rows {
  float* data;
  Index count, width;
  float* operator[](Index row) const { return data + row * width; }
};

// [sequences, tokens, heads, head size], with any strides but the last. A row is one token.
struct Heads {
  void* data;
  Index tokens, heads, sequence_stride, token_stride, head_stride;
  template <class T>
  T* at(Index row, Index head) const {
    return static_cast<T*>(data) + row / tokens * sequence_stride + row % tokens * token_stride +
           head * head_stride;
  }
};

// One layer's keys and values. For each head a page holds its keys, as 4 panels of 16 positions
// over the features, and then its values, as panels of 16 features over the 64 positions.
// In int8, each of the two is followed by the float scales of its 64 positions.
struct Pages {
  void* data;
  DType dtype;
  Index count, stride, heads, head_size, padded_size, slab;
  template <class T>
  T* keys(Index page, Index head) const {
    return static_cast<T*>(data) + page * stride + head * 2 * slab;
  }
  template <class T>
  T* values(Index page, Index head) const {
    return keys<T>(page, head) + slab;
  }
  // The panels of values that hold any features. In bfloat16 one more may be padding.
  Index value_size() const { return round_up(head_size, kPanel); }
  float* scales_of(std::int8_t* codes) const {
    return reinterpret_cast<float*>(codes + kPage * padded_size);
  }
};

// Keys and values that are in no pages. Each sequence is a span, and starts at position 0.
struct PlainKeys {
  Heads keys, values;
};

// Consecutive positions of one sequence. table[i] holds positions from (first_page + i) * kPage.
struct Span {
  Index first_row, position, count, first_page;
  std::vector<Index> table;
  Index page_of(Index at) const { return table[at / kPage - first_page]; }
  Index end() const { return position + count; }
};

// The keys [begin, end) that a query sees. Within a span, neither ever decreases.
struct Bounds {
  Index begin, end;
};

struct Batch {
  // With `columns`, positions run through a grid. Half of the frequencies turn with each axis.
  Batch(std::vector<Span> spans, std::vector<Bounds> bounds,
        const std::vector<double>& frequencies = {}, Index columns = 0);
  // Each row sees the key at its own position, and `back` before it.
  Batch(std::vector<Span> spans, Index back, const std::vector<double>& frequencies);
  // Lets each row also see the anchors (the sequence's `first` keys) that have left its window.
  // `tables` has each span's anchor pages. Against anchors, a query's RoPE position is capped at
  // first + back, as if they came directly before its window.
  void add_anchors(Index first, Index back, const std::vector<std::vector<Index>>& tables,
                   const std::vector<double>& frequencies);
  // Throws unless the page tables are valid and cover the visible keys (if `reading`), or the rows'
  // positions (if writing).
  void check(const Pages& pages, bool reading) const;

  std::vector<Span> spans;
  Index rows = 0;
  std::vector<Bounds> bounds;
  Index rotary_pairs = 0;          // 0 without rotary positions
  std::vector<float> rotation;     // [rows][cos, sin][rotary_pairs]
  std::shared_ptr<Batch> anchors;  // the same rows, over the anchor keys; may be null

 private:
  void number_rows();
  void rotate(const std::vector<double>& frequencies, Index last_position, Index columns = 0);
};

// The backward pass needs K in both the key and the value layout, and V in the key layout.
struct BackwardInputs {
  Pages keys, values;
  Heads queries, outs, grads;
  const float* log_sum_exp;
};

struct Gradients {
  Heads queries, keys, values;
  Index keys_per_span;
  float* deltas;  // rowsum(dO * O), one per query
};

struct Scoring {
  float scale;
  float softcap;             // 0 for none
  std::vector<float> sinks;  // one logit a query head, or none
};

struct Norm {
  std::vector<float> gain;  // empty for no norm
  std::vector<float> bias;  // may be empty
  float epsilon = 0;
  bool centered = false;  // LayerNorm, not RMSNorm
};

struct IntegerProduct;

struct Range {
  float low, high;
  bool operator==(const Range&) const = default;
};

// A weight matrix as panels of 16 outputs.
struct Matrix {
  void* data;
  DType dtype;  // of the operations that it is part of
  Format format;
  bool byte_inputs;  // a quantized matrix's inputs are rounded to 8 bits
  Index outputs, inputs, depth;
  std::vector<float> bias;        // may be empty
  const IntegerProduct* product;  // of its path, for a quantized format
  std::optional<Range> input_clamp, output_clamp;
  std::uint8_t* block_of(Index output, Index group) const {
    const Layout& layout = layout_of(format);
    const Index block = (output / kPanel * (depth / kGroup) + group) / layout.groups;
    return static_cast<std::uint8_t*>(data) + block * layout.bytes();
  }
  template <class T>
  T* panel_of(Index output) const {
    return static_cast<T*>(data) + round_down(output, kPanel) * depth;
  }
};

// Whether the two multiply inputs of one form.
inline bool same_format(const Matrix& a, const Matrix& b) {
  return a.format == b.format && a.byte_inputs == b.byte_inputs && a.input_clamp == b.input_clamp;
}

// The outputs of one task: c[rows, 16 * panels], for the rows from `first_row` on.
struct OutputBlock {
  Index first_row, rows, first_output, panels;
  float* c;
  Index c_stride;
};

// Consecutive rows of a matrix, before they are packed.
struct Slab {
  const std::byte* data;
  std::optional<DType> dtype;  // none if they are blocks of the matrix's format
  Index first_output, rows, row_bytes;
};

enum class Activation { kSilu, kGelu, kGeluTanh, kClampedSwiglu };

struct KeyWeights {
  Norm before;
  const Matrix* key;
  const Matrix* value;
  Norm key_norm;  // as wide as a head, or as all of them together
  Norm value_norm;
};

enum class GateFunction { kSigmoid, kSoftplus };

// The records below have the fields of those in kernels/program.py, which says what they mean.
struct QueryGrowth {
  double rate;  // 0 for none
  Index period;
};

struct AttentionWeights {
  Norm before;
  const Matrix* query;
  Norm query_norm;  // as wide as a head, or as all of them together
  Scoring scoring;
  const Matrix* output;
  Norm after;
  const Matrix* gate;  // may be null
  GateFunction gate_function;
  QueryGrowth growth;
};

struct FeedForwardWeights {
  Norm before;
  const Matrix* up;
  const Matrix* gate;  // may be null
  Activation activation;
  const Matrix* down;
  Norm after;
};

struct Routing {
  Index top;
  bool sigmoid, normalized;
  float softcap;  // 0 for none
};

struct MixtureWeights {
  Norm before_router;
  const Matrix* router;
  Routing routing;
  std::vector<float> gains, selection_bias;  // one for each expert, or none
  Norm before;
  std::vector<FeedForwardWeights> experts;  // whose own norms are not used
  Norm after;
};

struct HeadWeights {
  Norm before;
  const Matrix* output;
  float softcap;  // 0 for none
};

// How to choose one row's token. `Draw` in kernels/interface.py says what each field means.
struct Draw {
  Index row;
  std::map<std::string, double> settings;
  std::uint32_t seed;
  std::span<const std::int32_t> seen, repeated, repeats, biased, suppressed;
  std::span<const float> biases;
  std::span<const std::uint8_t> allowed;
};

}  // namespace sash
