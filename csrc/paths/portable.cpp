#include "paths/prelude.h"

namespace sash::portable {
// clang-format off
#include "isa/portable.h"
#include "ops/vector.h"
#include "ops/multiply.h"
#include "ops/operations.h"
// clang-format on
}  // namespace sash::portable
