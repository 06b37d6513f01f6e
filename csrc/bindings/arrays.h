// DLPack array types and helpers shared by the bindings.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "records.h"
#include "system.h"

namespace sash {

namespace nb = nanobind;

template <int kRank, class... Traits>
using Array = nb::ndarray<nb::ndim<kRank>, nb::device::cpu, Traits...>;
template <int kRank>
using Floats = Array<kRank, float, nb::c_contig>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

DType dtype_of(const auto& array) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(array.dtype().code);
  const int bits = array.dtype().bits;
  if (code == Code::Int && bits == 8) return DType::kInt8;
  // NumPy has no bfloat16, so its arrays hold the bits as uint16.
  if ((code == Code::Bfloat || code == Code::UInt) && bits == 16) return DType::kBFloat16;
  require(code == Code::Float && (bits == 16 || bits == 32), "unsupported element type");
  return bits == 16 ? DType::kFloat16 : DType::kFloat32;
}

Index size(const auto& array, int axis) { return static_cast<Index>(array.shape(axis)); }

// Gives the floats to a NumPy array.
inline nb::object to_numpy(Allocation floats, Index rows, Index width) {
  const nb::capsule owner(floats.get(), [](void* data) noexcept { std::free(data); });
  const std::size_t shape[] = {std::size_t(rows), std::size_t(width)};
  return nb::ndarray<nb::numpy, float>(floats.release(), 2, shape, owner).cast();
}

// These hold a reference to their array, so that `data` stays valid.
struct OwnedPages : Pages {
  Array<4> storage;
};
struct OwnedMatrix : Matrix {
  Array<1, std::uint8_t, nb::c_contig> storage;
};

Index matrix_bytes(Index outputs, Index inputs, Format format);

void bind_records(nb::module_& m);
void bind_paths(nb::module_& m);
void bind_program(nb::module_& m);
void bind_shortlist(nb::module_& m);

}  // namespace sash
