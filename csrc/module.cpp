#include "bindings/arrays.h"

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // torch keeps its operators, and so this module, to the very end
  sash::bind_records(m);
  sash::bind_paths(m);
}
