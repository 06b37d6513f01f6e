#include "paths/prelude.h"

namespace sash::portable {
constexpr Index kLanes = 4;  // SSE2 or NEON, which every x86-64 or aarch64 processor has
// clang-format off
#include "isa/portable.h"
#include "ops/vector.h"
#include "ops/multiply.h"
#include "ops/quantized_product.h"
#include "ops/operations.h"
// clang-format on
}  // namespace sash::portable
