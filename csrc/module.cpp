#include "bindings/arrays.h"

NB_MODULE(_native, m) {
  // torch keeps its operators, and so this module, to the very end.
  nanobind::set_leak_warnings(false);
  sash::bind_records(m);
  sash::bind_paths(m);
}
