#include "bindings/arrays.h"
#include "mapping_guard.h"

NB_MODULE(_native, m) {
  // torch's operator registry keeps our objects alive until exit, which nanobind reports as leaks.
  nanobind::set_leak_warnings(false);
  sash::bind_records(m);
  sash::bind_paths(m);
  sash::bind_program(m);
  sash::bind_shortlist(m);
  using sash::MappingGuard;
  nanobind::class_<MappingGuard>(m, "MappingGuard")
      .def_static(
          "acquire",
          [](sash::Array<1, const std::uint8_t> mapping) {
            return MappingGuard::acquire(mapping.data(), mapping.size());
          },
          nanobind::rv_policy::reference)
      .def_prop_ro("faulted", [](const MappingGuard& guard) { return guard.faulted.load(); })
      .def("release", &MappingGuard::release);
}
