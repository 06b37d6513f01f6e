// Binds the operations outside a program: attention alone, packing and sampling.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <deque>

#include "bindings/checks.h"
#include "bindings/weights.h"
#include "pack_queue.h"
#include "paths.h"
#include "scratch.h"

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

// Calling on other threads takes microseconds, which is more than the smallest calls do.
const Threads& threads_for(Index products, const Threads& threads) {
  static const Threads kAlone(1);
  return products < 64 * 1024 ? kAlone : threads;
}

void write(const Path& path, const Threads& threads, const OwnedPages& pages, const Batch& batch,
           const HeadArray& keys, const HeadArray& values) {
  constexpr Index kProductsPerElement = 8;
  batch.check(pages, false);
  path.operations(pages.dtype)
      .write(threads_for(kProductsPerElement * keys.size(), threads), pages, batch,
             heads_of(keys, pages, batch.rows, pages.heads),
             heads_of(values, pages, batch.rows, pages.heads));
}

void attend_heads(const Path& path, const Threads& threads, const Pages& pages,
                  const PlainKeys* plain, const Batch& batch, nb::handle given, Heads queries,
                  Heads out, float* log_sum_exp) {
  const Scoring scoring = scoring_of(given);
  check_queries(pages, batch, scoring, queries.heads);
  const nb::gil_scoped_release unlocked;
  Index keys = 0;
  for (const Bounds seen : batch.bounds) keys += round_up(seen.end - seen.begin, 32);
  path.operations(pages.dtype)
      .attend(threads_for(keys * queries.heads * pages.padded_size, threads), pages, plain, batch,
              scoring, queries, out, log_sum_exp);
}

void attend(const Path& path, const Threads& threads, const OwnedPages& pages, const Batch& batch,
            nb::handle scoring, const HeadArray& queries, const HeadArray& out,
            const std::optional<Floats<2>>& log_sum_exp) {
  const Index heads = head_count(queries);
  require(!log_sum_exp || rows_of(*log_sum_exp, heads).count == batch.rows, "one sum a query");
  attend_heads(path, threads, pages, nullptr, batch, scoring,
               heads_of(queries, pages, batch.rows, heads), heads_of(out, pages, batch.rows, heads),
               log_sum_exp ? log_sum_exp->data() : nullptr);
}

// `inputs` is (queries, keys, values). All are [sequences, heads, tokens, head size].
void attend_window(const Path& path, const Threads& threads, const std::array<Array<4>, 3>& inputs,
                   Index window, nb::handle scoring, const Array<4>& out) {
  const auto& [queries, keys, values] = inputs;
  const Index sequences = size(keys, 0), length = size(keys, 2), head_size = size(keys, 3);
  const Index count = size(queries, 2), start = length - count;
  const DType dtype = dtype_of(keys);
  require(keys.size() > 0 && head_size <= kMaxHeadSize && dtype != DType::kInt8 && start >= 0,
          "the keys do not match the queries");
  const auto heads_like = [&](const Array<4>& x, const Array<4>& like) {
    require(dtype_of(x) == dtype && size(x, 0) == sequences && size(x, 1) == size(like, 1) &&
                size(x, 2) == size(like, 2) && size(x, 3) == head_size &&
                (x.stride(3) == 1 || head_size == 1),
            "the heads do not match each other");
    return Heads{x.data(), size(x, 2), size(x, 1), x.stride(0), x.stride(2), x.stride(1)};
  };
  const PlainKeys plain{heads_like(keys, keys), heads_like(values, keys)};
  const Index padded = padded_depth(head_size, dtype), slab = kPage * padded;
  const Pages segment{nullptr,       dtype,     kPagesInSegment, 2 * slab,
                      size(keys, 1), head_size, padded,          slab};
  Span span{0, start, count, std::max<Index>(0, start - window + 1) / kPage, {}};
  for (Index page = span.first_page; page < ceil_div(length, kPage); ++page)
    span.table.push_back(page % kPagesInSegment);
  const Batch batch(std::vector(sequences, span), window - 1, {});
  attend_heads(path, threads, segment, &plain, batch, scoring, heads_like(queries, queries),
               heads_like(out, queries), nullptr);
}

// `inputs` is (queries, outputs, output gradients). `gradients` receives (dQ, dK, dV).
void attend_backward(const Path& path, const Threads& threads, const OwnedPages& keys,
                     const OwnedPages& values, const Batch& batch, nb::handle given,
                     const std::array<HeadArray, 3>& inputs, const Floats<2>& log_sum_exp,
                     const std::array<HeadArray, 3>& gradients, const Floats<2>& deltas) {
  const Scoring scoring = scoring_of(given);
  const nb::gil_scoped_release unlocked;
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

// Holds Python buffers open, so that they cannot be resized while they are read. This takes a tenth
// of the time of nanobind's arrays.
class OpenBuffers {
 public:
  ~OpenBuffers() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  template <class T>
  std::span<const T> span_of(nb::handle object) {
    Py_buffer& view = views_.emplace_back();
    if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_SIMPLE)) throw nb::python_error();
    require(view.itemsize == sizeof(T), "a list of a draw has the wrong type");
    return {static_cast<const T*>(view.buf), view.len / sizeof(T)};
  }

 private:
  std::deque<Py_buffer> views_;
};

// `fields` are those of Draw in kernels/interface.py.
Draw draw_of(nb::handle fields, Index width, OpenBuffers& buffers) {
  const auto tokens = [&](int field) {
    const auto list = buffers.span_of<std::int32_t>(fields[field]);
    for (const Index token : list) require(token >= 0 && token < width, "no such token");
    return list;
  };
  Draw draw{.row = nb::cast<Index>(fields[0]),
            .settings = nb::cast<std::map<std::string, double>>(fields[1]),
            .seed = nb::cast<std::uint32_t>(fields[2]),
            .seen = tokens(3),
            .repeated = tokens(4),
            .repeats = buffers.span_of<std::int32_t>(fields[5]),
            .biased = tokens(6),
            .suppressed = tokens(8),
            .biases = buffers.span_of<float>(fields[7]),
            .allowed = buffers.span_of<std::uint8_t>(fields[9])};
  require(draw.repeated.size() == draw.repeats.size() && draw.biased.size() == draw.biases.size() &&
              (draw.allowed.empty() || std::ssize(draw.allowed) * 8 >= width),
          "the lists of a draw do not match");
  return draw;
}

std::vector<Index> sample(const Path& path, const Threads& threads, const Floats<2>& logits,
                          nb::handle given) {
  const Index width = size(logits, 1);
  OpenBuffers buffers;
  std::vector<Draw> draws;
  for (nb::handle fields : given) {
    const Index row = draws.emplace_back(draw_of(fields, width, buffers)).row;
    require(width > 0 && row >= 0 && row < size(logits, 0), "no logits to draw from");
  }
  std::vector<Index> tokens(draws.size());
  if (!draws.empty()) {
    const nb::gil_scoped_release unlocked;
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
      .def("stop", &Threads::stop)
      .def_ro("count", &Threads::count)
      .def_rw("task_times", &Threads::task_times);
  nb::class_<PackQueue>(m, "PackQueue")
      .def(nb::init<const Path&, int>(), nb::keep_alive<1, 2>())
      .def("add", add_slab, "matrix"_a, "first"_a, "rows"_a.noconvert())
      .def("pack_next", &PackQueue::pack_next, release_gil)
      .def("stop", &PackQueue::stop, release_gil);
  nb::class_<Path>(m, "Path")
      .def_ro("name", &Path::name)
      .def("runs_here", [](const Path& path) { return path.runs_here(); })
      .def("write", write, release_gil)
      .def("attend", attend, "threads"_a, "pages"_a, "batch"_a, "scoring"_a, "queries"_a, "out"_a,
           "log_sum_exp"_a.none())
      .def("attend_window", attend_window)
      .def("attend_backward", attend_backward)
      .def("pack", pack, release_gil)
      .def("sample", sample);
  m.def("release_scratch", release_scratch);
  m.def("paths", paths, nb::rv_policy::copy);
}

}  // namespace sash
