// Binds each operation. Shapes are validated here, because the kernels do not check them.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "bindings/arrays.h"
#include "pack_queue.h"
#include "paths.h"

namespace sash {
namespace {

using namespace nb::literals;

Rows rows_of(const Floats<2>& x, Index width) {
  require(size(x, 0) > 0 && size(x, 1) == width, "the rows do not match the weights");
  return {x.data(), size(x, 0), width};
}

// [rows, heads, head size], or with the rows as [sequences, tokens].
using HeadArray = nb::ndarray<nb::device::cpu>;

Index head_count(const HeadArray& x) {
  require(x.ndim() == 3 || x.ndim() == 4, "heads have three or four dimensions");
  return size(x, x.ndim() - 2);
}

Index row_count(const HeadArray& x) { return size(x, 0) * (x.ndim() == 4 ? size(x, 1) : 1); }

Heads heads_of(const HeadArray& x, const Pages& pages, Index rows, Index heads) {
  const int last = x.ndim() - 1;
  require(head_count(x) == heads && row_count(x) == rows && pages.dtype != DType::kInt8 &&
              dtype_of(x) == pages.dtype && size(x, last) == pages.head_size &&
              (x.stride(last) == 1 || pages.head_size == 1),
          "the heads do not match the batch and the pages");
  return {x.data(), size(x, last - 2), heads, x.stride(0), x.stride(last - 2), x.stride(last - 1)};
}

void check_norm(const Norm& norm, Index width) {
  require((norm.gain.empty() || std::ssize(norm.gain) == width) &&
              (norm.bias.empty() || std::ssize(norm.bias) == width),
          "a norm has the wrong width");
}

// A QK norm may cover one head, or all heads together.
void check_head_norm(const Norm& norm, Index heads, Index size) {
  check_norm(norm, std::ssize(norm.gain) == size ? size : heads * size);
}

void check_pages(const Pages& pages, const Matrix& matrix) {
  require(pages.dtype == matrix.dtype || pages.dtype == DType::kInt8,
          "the pages have another type");
}

void check_matrix(const Matrix& matrix, const Matrix& like, Index outputs, Index inputs) {
  require(matrix.dtype == like.dtype && matrix.outputs == outputs && matrix.inputs == inputs,
          "a matrix has the wrong shape or type");
}

void check_queries(const Pages& pages, const Batch& batch, const Scoring& scoring, Index heads) {
  require(heads > 0 && heads % pages.heads == 0, "the query heads do not form groups");
  require(scoring.sinks.empty() || std::ssize(scoring.sinks) == heads, "one sink for each head");
  require(batch.rows * heads <= UINT32_MAX, "too many queries for one call");
  batch.check(pages, true);
}

void write(const Path& path, const Threads& threads, const OwnedPages& pages, const Batch& batch,
           const HeadArray& keys, const HeadArray& values) {
  batch.check(pages, false);
  path.operations(pages.dtype)
      .write(threads, pages, batch, heads_of(keys, pages, batch.rows, pages.heads),
             heads_of(values, pages, batch.rows, pages.heads));
}

void attend(const Path& path, const Threads& threads, const OwnedPages& pages, const Batch& batch,
            const Scoring& scoring, const HeadArray& queries, const HeadArray& out,
            const std::optional<Floats<2>>& log_sum_exp) {
  const Index heads = head_count(queries);
  check_queries(pages, batch, scoring, heads);
  require(!log_sum_exp || rows_of(*log_sum_exp, heads).count == batch.rows, "one sum a query");
  path.operations(pages.dtype)
      .attend(threads, pages, batch, scoring, heads_of(queries, pages, batch.rows, heads),
              heads_of(out, pages, batch.rows, heads), log_sum_exp ? log_sum_exp->data() : nullptr);
}

// `inputs` is (queries, outputs, output gradients). `gradients` receives (dQ, dK, dV).
void attend_backward(const Path& path, const Threads& threads, const OwnedPages& keys,
                     const OwnedPages& values, const Batch& batch, const Scoring& scoring,
                     const std::array<HeadArray, 3>& inputs, const Floats<2>& log_sum_exp,
                     const std::array<HeadArray, 3>& gradients, const Floats<2>& deltas) {
  const Index heads = head_count(inputs[0]), spans = std::ssize(batch.spans);
  require(spans > 0 && keys.dtype == values.dtype && keys.heads == values.heads &&
              keys.head_size == values.head_size && keys.count == values.count,
          "the keys do not match the values");
  check_queries(keys, batch, scoring, heads);
  require(
      rows_of(log_sum_exp, heads).count == batch.rows && rows_of(deltas, heads).count == batch.rows,
      "one sum and one product a query");
  require(head_count(gradients[1]) == keys.heads, "the gradients do not match the keys");
  const Index length = row_count(gradients[1]) / spans;
  const auto by_query = [&](const HeadArray& x) { return heads_of(x, keys, batch.rows, heads); };
  const auto by_key = [&](const HeadArray& x) {
    return heads_of(x, keys, spans * length, keys.heads);
  };
  path.operations(keys.dtype)
      .attend_backward(threads,
                       {keys, values, by_query(inputs[0]), by_query(inputs[1]), by_query(inputs[2]),
                        log_sum_exp.data()},
                       batch, scoring,
                       {by_query(gradients[0]), by_key(gradients[1]), by_key(gradients[2]), length,
                        deltas.data()});
}

using SlabArray = Array<2, nb::ro, nb::c_contig>;

Slab slab_of(const Matrix& matrix, Index first, const SlabArray& rows) {
  const Format format = matrix.format;
  const bool is_blocks = rows.itemsize() == 1;
  Index width = matrix.inputs;
  if (is_quantized(format)) {
    require(is_blocks || format == Format::kQ8_0 || format == Format::kQ4_0,
            "Sash does not quantize to this format");
    const Layout& layout = layout_of(format);
    if (is_blocks) width = matrix.depth / kGroup / layout.groups * layout.file_bytes;
  }
  require((is_quantized(format) || !is_blocks) && size(rows, 1) == width && first >= 0 &&
              first + size(rows, 0) <= matrix.outputs,
          "the rows do not fit the matrix");
  return {static_cast<const std::byte*>(rows.data()),
          is_blocks ? std::nullopt : std::optional(dtype_of(rows)), first, size(rows, 0),
          width * static_cast<Index>(rows.itemsize())};
}

void pack(const Path& path, const Threads& threads, const OwnedMatrix& matrix, Index first,
          const SlabArray& rows) {
  path.operations(matrix.dtype).pack(threads, matrix, slab_of(matrix, first, rows));
}

void add_slab(PackQueue& queue, const OwnedMatrix& matrix, Index first, const SlabArray& rows) {
  queue.add(matrix, slab_of(matrix, first, rows));
}

void embed(const Path& path, const OwnedMatrix& matrix, const std::vector<Index>& tokens,
           const Floats<2>& out) {
  require(size(out, 0) == std::ssize(tokens), "one row for each token");
  for (const Index token : tokens) require(token >= 0 && token < matrix.outputs, "no such row");
  path.operations(matrix.dtype).embed(matrix, tokens, rows_of(out, matrix.inputs));
}

void store_keys(const Path& path, const KeyWeights& weights, const Threads& threads,
                const Floats<2>& x, const OwnedPages& pages, const Batch& batch) {
  const Index width = size(x, 1);
  require(size(x, 0) == batch.rows, "the rows do not match the batch");
  check_norm(weights.before, width);
  check_pages(pages, *weights.key);
  check_matrix(*weights.key, *weights.key, pages.heads * pages.head_size, width);
  check_matrix(*weights.value, *weights.key, pages.heads * pages.head_size, width);
  check_head_norm(weights.key_norm, pages.heads, pages.head_size);
  check_norm(weights.value_norm, pages.head_size);
  batch.check(pages, false);
  path.operations(weights.key->dtype).store_keys(threads, weights, rows_of(x, width), pages, batch);
}

void add_attention(const Path& path, const AttentionWeights& weights, const Threads& threads,
                   const Floats<2>& x, const OwnedPages& pages, const Batch& batch) {
  const Index width = size(x, 1), heads = weights.query->outputs / pages.head_size;
  require(size(x, 0) == batch.rows, "the rows do not match the batch");
  check_norm(weights.before, width);
  check_pages(pages, *weights.query);
  check_matrix(*weights.query, *weights.query, heads * pages.head_size, width);
  check_head_norm(weights.query_norm, heads, pages.head_size);
  check_matrix(*weights.output, *weights.query, width, heads * pages.head_size);
  check_norm(weights.after, width);
  if (const Matrix* gate = weights.gate) {
    check_matrix(*gate, *weights.query, gate->outputs == heads ? heads : heads * pages.head_size,
                 width);
  }
  require(!weights.growth.rate || weights.growth.period > 0, "the growth has no period");
  check_queries(pages, batch, weights.scoring, heads);
  path.operations(weights.query->dtype)
      .add_attention(threads, weights, rows_of(x, width), pages, batch);
}

Rows rows_like(const Floats<2>& x, const Floats<2>& other, Index width) {
  require(size(x, 0) == size(other, 0), "the rows differ in number");
  return rows_of(x, width);
}

void check_feed_forward(const FeedForwardWeights& weights, const Matrix& like) {
  check_matrix(*weights.up, like, like.outputs, like.inputs);
  if (weights.gate) check_matrix(*weights.gate, like, like.outputs, like.inputs);
  check_matrix(*weights.down, like, like.inputs, like.outputs);
  check_norm(weights.before, like.inputs);
  check_norm(weights.after, like.inputs);
}

void add_feed_forward(const Path& path, const FeedForwardWeights& weights, const Threads& threads,
                      const Floats<2>& x, const Floats<2>& into,
                      const std::optional<Floats<2>>& factors) {
  const Matrix& up = *weights.up;
  check_feed_forward(weights, up);
  path.operations(up.dtype).add_feed_forward(threads, weights, rows_of(x, up.inputs),
                                             rows_like(into, x, up.inputs),
                                             factors ? rows_like(*factors, x, up.outputs) : Rows{});
}

void add_experts(const Path& path, const MixtureWeights& weights, const Threads& threads,
                 const Floats<2>& x, const Floats<2>& into) {
  const Index count = std::ssize(weights.experts), width = size(x, 1);
  require(0 < weights.routing.top && weights.routing.top <= count, "too few experts");
  for (const std::vector<float>* values : {&weights.gains, &weights.selection_bias}) {
    require(values->empty() || std::ssize(*values) == count, "one gain or bias for each expert");
  }
  const Matrix& up = *weights.experts[0]->up;
  const FeedForwardWeights& any = *weights.experts[0];
  for (const FeedForwardWeights* expert : weights.experts) {
    check_feed_forward(*expert, up);
    require(same_format(*expert->up, up) && same_format(*expert->down, *any.down) &&
                !expert->gate == !any.gate && (!any.gate || same_format(*expert->gate, *any.gate)),
            "the experts differ in format");
  }
  check_matrix(*weights.router, *weights.router, count, width);
  require(weights.router->dtype == up.dtype, "the router has another type");
  for (const Norm* norm : {&weights.before_router, &weights.before, &weights.after}) {
    check_norm(*norm, width);
  }
  path.operations(up.dtype).add_experts(threads, weights, rows_of(x, up.inputs),
                                        rows_like(into, x, width));
}

// The weights of whole layers. Python keeps them alive.
struct Stack {
  using Layer = std::tuple<const KeyWeights*, const AttentionWeights*,
                           std::variant<const FeedForwardWeights*, const MixtureWeights*>>;
  std::vector<Layer> layers;
};

void run_stack(const Path& path, const Stack& stack, const Threads& threads, const Floats<2>& x,
               const std::vector<const OwnedPages*>& pages,
               const std::vector<const Batch*>& batches) {
  require(pages.size() == stack.layers.size() && batches.size() == pages.size(),
          "each layer needs its pages and its batch");
  for (std::size_t i = 0; i < pages.size(); ++i) {
    const auto& [keys, attention, feed_forward] = stack.layers[i];
    store_keys(path, *keys, threads, x, *pages[i], *batches[i]);
    add_attention(path, *attention, threads, x, *pages[i], *batches[i]);
    if (const auto* mlp = std::get_if<const FeedForwardWeights*>(&feed_forward)) {
      add_feed_forward(path, **mlp, threads, x, x, std::nullopt);
    } else {
      add_experts(path, *std::get<const MixtureWeights*>(feed_forward), threads, x, x);
    }
  }
}

void linear(const Path& path, const OwnedMatrix& matrix, const Threads& threads, const Floats<2>& x,
            const Floats<2>& out) {
  path.operations(matrix.dtype)
      .linear(threads, matrix, rows_of(x, matrix.inputs), rows_like(out, x, matrix.outputs));
}

void add_normalized(const Path& path, const Norm& norm, const Threads& threads, const Floats<2>& x,
                    const Floats<2>& into) {
  const Index width = size(x, 1);
  check_norm(norm, width);
  path.operations(DType::kFloat32)
      .add_normalized(threads, norm, rows_of(x, width), rows_like(into, x, width));
}

void head(const Path& path, const HeadWeights& weights, const Threads& threads, const Floats<2>& x,
          const Floats<2>& logits, const Floats<1>& log_sum_exp) {
  const Matrix& matrix = *weights.output;
  require(size(logits, 0) == size(x, 0) && size(log_sum_exp, 0) == size(x, 0), "one result a row");
  check_norm(weights.before, matrix.inputs);
  path.operations(matrix.dtype)
      .head(threads, weights, rows_of(x, matrix.inputs), rows_of(logits, matrix.outputs),
            log_sum_exp.data());
}

template <class T>
using List = Array<1, const T, nb::c_contig>;
using Tokens = List<std::int32_t>;
// The fields of Draw in kernels/interface.py, in order.
using DrawFields = std::tuple<Index, std::map<std::string, double>, double, Tokens, Tokens, Tokens,
                              Tokens, List<float>, Tokens, List<std::uint8_t>>;

std::vector<Index> sample(const Path& path, const Threads& threads, const Floats<2>& logits,
                          const std::vector<DrawFields>& fields) {
  const Index width = size(logits, 1);
  const auto view = [](const auto& list) { return std::span(list.data(), list.size()); };
  const auto tokens_in = [&](const Tokens& list) {
    for (const Index token : view(list)) require(token >= 0 && token < width, "no such token");
    return view(list);
  };
  std::vector<Draw> draws;
  for (const auto& [row, settings, uniform, seen, repeated, repeats, biased, biases, suppressed,
                    allowed] : fields) {
    require(width > 0 && row >= 0 && row < size(logits, 0), "no logits to draw from");
    require(repeated.size() == repeats.size() && biased.size() == biases.size() &&
                (allowed.size() == 0 || size(allowed, 0) * 8 >= width),
            "the lists of a draw do not match");
    draws.push_back({row, settings, uniform, tokens_in(seen), tokens_in(repeated), view(repeats),
                     tokens_in(biased), tokens_in(suppressed), view(biases), view(allowed)});
  }
  std::vector<Index> tokens(draws.size());
  if (!draws.empty()) {
    path.operations(DType::kFloat32).sample(threads, rows_of(logits, width), draws, tokens.data());
  }
  return tokens;
}

}  // namespace

void bind_paths(nb::module_& m) {
  const nb::call_guard<nb::gil_scoped_release> release_gil;
  nb::class_<Threads>(m, "Threads")
      .def(
          "__init__",
          [](Threads* self, int count, std::uintptr_t openmp) {
            new (self) Threads(count, reinterpret_cast<OpenMpParallel>(openmp));
          },
          "count"_a, "openmp"_a = 0)
      .def_ro("count", &Threads::count)
      .def_rw("task_times", &Threads::task_times);
  nb::class_<PackQueue>(m, "PackQueue")
      .def(nb::init<const Path&, int>(), nb::keep_alive<1, 2>())
      .def("add", add_slab, "matrix"_a, "first"_a, "rows"_a.noconvert())
      .def("pack_next", &PackQueue::pack_next, release_gil)
      .def("stop", &PackQueue::stop, release_gil);
  nb::class_<Stack>(m, "Stack").def(nb::init<std::vector<Stack::Layer>>(), nb::keep_alive<1, 2>());
  nb::class_<Path>(m, "Path")
      .def_ro("name", &Path::name)
      .def("runs_here", [](const Path& path) { return path.runs_here(); })
      .def("write", write, release_gil)
      .def("attend", attend, "threads"_a, "pages"_a, "batch"_a, "scoring"_a, "queries"_a, "out"_a,
           "log_sum_exp"_a.none(), release_gil)
      .def("attend_backward", attend_backward, release_gil)
      .def("pack", pack, release_gil)
      .def("embed", embed, release_gil)
      .def("store_keys", store_keys, release_gil)
      .def("add_attention", add_attention, release_gil)
      .def("add_feed_forward", add_feed_forward, "weights"_a, "threads"_a, "x"_a, "into"_a,
           "factors"_a.none(), release_gil)
      .def("add_experts", add_experts, release_gil)
      .def("run_stack", run_stack, release_gil)
      .def("linear", linear, release_gil)
      .def("add_normalized", add_normalized, release_gil)
      .def("head", head, release_gil)
      .def("sample", sample, release_gil);
  m.def("paths", paths, nb::rv_policy::copy);
}

}  // namespace sash
