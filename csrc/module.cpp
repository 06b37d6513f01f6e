#include "bindings/arrays.h"

NB_MODULE(_native, m) {
  // torch's operator registry keeps our objects alive until exit, which nanobind reports as leaks.
  nanobind::set_leak_warnings(false);
  sash::bind_records(m);
  sash::bind_paths(m);
}
