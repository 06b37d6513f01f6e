// Python constructors for the structs in records.h.
#include <nanobind/stl/tuple.h>

#include <cstring>

#include "bindings/arrays.h"

namespace sash {
namespace {

using namespace nb::literals;

Index depth_of(Index inputs, Format format) {
  if (is_quantized(format)) return round_up(inputs, kGroup);
  return padded_depth(inputs, format == Format::kBFloat16 ? DType::kBFloat16 : DType::kFloat32);
}

Index matrix_bytes(Index outputs, Index inputs, Format format) {
  const Index panels = ceil_div(outputs, kPanel), depth = depth_of(inputs, format);
  if (!is_quantized(format)) return panels * depth * kPanel * (format == Format::kFloat32 ? 4 : 2);
  const Layout& layout = layout_of(format);
  require(depth / kGroup % layout.groups == 0, "the rows are not whole blocks");
  return panels * (depth / kGroup / layout.groups) * layout.bytes();
}

void bind_storage(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("float32", DType::kFloat32)
      .value("bfloat16", DType::kBFloat16)
      .value("float16", DType::kFloat16)
      .value("int8", DType::kInt8);
  auto formats = nb::enum_<Format>(m, "Format")
                     .value("float32", Format::kFloat32)
                     .value("bfloat16", Format::kBFloat16)
                     .value("float16", Format::kFloat16)
                     .value("MXFP4_PAIRED", Format::kMxfp4Paired);
  for (int i = int(Format::kQ8_0); i <= int(Format::kMxfp4); ++i) {
    formats.value(layout_of(Format(i)).name, Format(i));
  }
  m.def("matrix_bytes", matrix_bytes);
  nb::class_<OwnedPages>(m, "Pages")
      .def("__init__",
           [](OwnedPages* self, Array<4> storage, Index head_size) {
             const DType dtype = dtype_of(storage);
             const Index padded = padded_depth(head_size, dtype);
             const Index slab = kPage * (padded + (dtype == DType::kInt8 ? sizeof(float) : 0));
             require(head_size > 0 && head_size <= kMaxHeadSize && size(storage, 1) > 0 &&
                         size(storage, 2) == 2 && size(storage, 3) == slab &&
                         storage.stride(3) == 1 && storage.stride(2) == slab &&
                         (storage.stride(1) == 2 * slab || size(storage, 1) == 1),
                     "the storage is not laid out as pages");
             new (self) OwnedPages{{storage.data(), dtype, size(storage, 0), storage.stride(0),
                                    size(storage, 1), head_size, padded, slab},
                                   storage};
           })
      .def_ro("dtype", &OwnedPages::dtype);
  nb::class_<OwnedMatrix>(m, "Matrix")
      .def("__init__",
           [](OwnedMatrix* self, Array<1, std::uint8_t, nb::c_contig> storage, Index outputs,
              Index inputs, DType dtype, Format format, bool byte_inputs, std::vector<float> bias) {
             require(outputs > 0 && inputs > 0 &&
                         size(storage, 0) == matrix_bytes(outputs, inputs, format) &&
                         (bias.empty() || std::ssize(bias) == outputs),
                     "the storage does not match the matrix");
             const Index depth = depth_of(inputs, format);
             new (self) OwnedMatrix{{storage.data(), dtype, format, byte_inputs, outputs, inputs,
                                     depth, std::move(bias)},
                                    storage};
           })
      .def_ro("outputs", &OwnedMatrix::outputs)
      .def_ro("inputs", &OwnedMatrix::inputs);
}

// Position, row count, first page, page table and anchor page table.
using SpanFields = std::tuple<Index, Index, Index, std::vector<Index>, std::vector<Index>>;

std::vector<Span> spans_of(std::vector<SpanFields>& fields) {
  std::vector<Span> spans;
  for (auto& [position, count, first_page, table, _] : fields) {
    spans.push_back({0, position, count, first_page, std::move(table)});
  }
  return spans;
}

void bind_batch(nb::module_& m) {
  nb::class_<Batch>(m, "Batch")
      .def("__init__",
           [](Batch* self, std::vector<SpanFields> fields, Index back, Index first,
              const std::vector<double>& frequencies) {
             Batch batch(spans_of(fields), back, frequencies);
             if (first > 0) {
               std::vector<std::vector<Index>> tables;
               for (auto& span : fields) tables.push_back(std::move(std::get<4>(span)));
               batch.add_anchors(first, back, tables, frequencies);
             }
             new (self) Batch(std::move(batch));
           })
      .def("__init__",
           [](Batch* self, std::vector<SpanFields> fields,
              const Array<2, Index, nb::c_contig>& array, const std::vector<double>& frequencies) {
             require(size(array, 1) == 2, "bounds are pairs");
             std::vector<Bounds> bounds(size(array, 0));
             std::memcpy(bounds.data(), array.data(), array.nbytes());
             new (self) Batch(spans_of(fields), std::move(bounds), frequencies);
           });
}

void bind_weights(nb::module_& m) {
  using MatrixPtr = const OwnedMatrix*;
  nb::class_<Scoring>(m, "Scoring").def(nb::init<float, float, std::vector<float>>());
  nb::class_<Norm>(m, "Norm").def(nb::init<std::vector<float>, std::vector<float>, float, bool>());
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("clamped_swiglu", Activation::kClampedSwiglu);
  nb::class_<KeyWeights>(m, "KeyWeights")
      .def(nb::init<Norm, MatrixPtr, MatrixPtr, Norm, Norm>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>());
  nb::enum_<GateFunction>(m, "GateFunction")
      .value("sigmoid", GateFunction::kSigmoid)
      .value("softplus", GateFunction::kSoftplus);
  nb::class_<QueryGrowth>(m, "QueryGrowth").def(nb::init<double, Index>());
  nb::class_<Routing>(m, "Routing").def(nb::init<Index, bool, bool, float>());
  nb::class_<AttentionWeights>(m, "AttentionWeights")
      .def(nb::init<Norm, MatrixPtr, Norm, Scoring, MatrixPtr, Norm, MatrixPtr, GateFunction,
                    QueryGrowth>(),
           "before"_a, "query"_a, "query_norm"_a, "scoring"_a, "output"_a, "after"_a,
           "gate"_a.none(), "gate_function"_a, "growth"_a, nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 6>(), nb::keep_alive<1, 8>());
  nb::class_<FeedForwardWeights>(m, "FeedForwardWeights")
      .def(nb::init<Norm, MatrixPtr, MatrixPtr, Activation, MatrixPtr, Norm>(), "before"_a, "up"_a,
           "gate"_a.none(), "activation"_a, "down"_a, "after"_a, nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>(), nb::keep_alive<1, 6>());
  nb::class_<MixtureWeights>(m, "MixtureWeights")
      .def(nb::init<Norm, MatrixPtr, Routing, std::vector<float>, std::vector<float>, Norm,
                    std::vector<const FeedForwardWeights*>, Norm>(),
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 8>());
  nb::class_<HeadWeights>(m, "HeadWeights")
      .def(nb::init<Norm, MatrixPtr, float>(), nb::keep_alive<1, 3>());
}

}  // namespace

void bind_records(nb::module_& m) {
  bind_storage(m);
  bind_batch(m);
  bind_weights(m);
}

}  // namespace sash
