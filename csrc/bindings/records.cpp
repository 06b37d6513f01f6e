// Python constructors for the structs in records.h.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <cstring>

#include "bindings/arrays.h"
#include "paths.h"

namespace sash {
namespace {

using namespace nb::literals;

Index depth_of(Index inputs, Format format) {
  if (is_quantized(format)) return round_up(inputs, kGroup);
  return padded_depth(inputs, format == Format::kBFloat16 ? DType::kBFloat16 : DType::kFloat32);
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
      .def("__init__", [](OwnedMatrix* self, const Path& path,
                          Array<1, std::uint8_t, nb::c_contig> storage, Index outputs, Index inputs,
                          DType dtype, Format format, bool byte_inputs, std::vector<float> bias,
                          std::optional<std::tuple<float, float, float, float>> clamp) {
        require(outputs > 0 && inputs > 0 &&
                    size(storage, 0) == matrix_bytes(outputs, inputs, format) &&
                    (bias.empty() || std::ssize(bias) == outputs),
                "the storage does not match the matrix");
        const Index depth = depth_of(inputs, format);
        new (self) OwnedMatrix{{storage.data(),
                                dtype,
                                format,
                                byte_inputs,
                                outputs,
                                inputs,
                                depth,
                                std::move(bias),
                                path.integer_product,
                                {},
                                {}},
                               storage};
        if (!clamp) return;
        const auto [input_min, input_max, output_min, output_max] = *clamp;
        self->input_clamp = {input_min, input_max}, self->output_clamp = {output_min, output_max};
      });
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

void add_anchors(Batch& batch, std::vector<SpanFields>& fields, Index first, Index back,
                 const std::vector<double>& frequencies) {
  if (first <= 0) return;
  std::vector<std::vector<Index>> tables;
  for (auto& span : fields) tables.push_back(std::move(std::get<4>(span)));
  batch.add_anchors(first, back, tables, frequencies);
}

void bind_batch(nb::module_& m) {
  nb::class_<Batch>(m, "Batch")
      .def("__init__",
           [](Batch* self, std::vector<SpanFields> fields, Index back, Index first,
              const std::vector<double>& frequencies) {
             Batch batch(spans_of(fields), back, frequencies);
             add_anchors(batch, fields, first, back, frequencies);
             new (self) Batch(std::move(batch));
           })
      .def("__init__", [](Batch* self, std::vector<SpanFields> fields,
                          const Array<2, Index, nb::c_contig>& array, Index back, Index first,
                          const std::vector<double>& frequencies, Index columns) {
        require(size(array, 1) == 2, "bounds are pairs");
        std::vector<Bounds> bounds(size(array, 0));
        std::memcpy(bounds.data(), array.data(), array.nbytes());
        Batch batch(spans_of(fields), std::move(bounds), frequencies, columns);
        add_anchors(batch, fields, first, back, frequencies);
        new (self) Batch(std::move(batch));
      });
}

}  // namespace

Index matrix_bytes(Index outputs, Index inputs, Format format) {
  const Index panels = ceil_div(outputs, kPanel), depth = depth_of(inputs, format);
  if (!is_quantized(format)) return panels * depth * kPanel * (format == Format::kFloat32 ? 4 : 2);
  const Layout& layout = layout_of(format);
  require(depth / kGroup % layout.groups == 0, "the rows are not whole blocks");
  return panels * (depth / kGroup / layout.groups) * layout.bytes();
}

void bind_records(nb::module_& m) {
  bind_storage(m);
  bind_batch(m);
}

}  // namespace sash
