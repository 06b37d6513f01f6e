#include "paths/prelude.h"

SASH_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#define SASH_SDOT

namespace sash::neon {
// clang-format off
#include "isa/neon.h"
#include "ops/vector.h"
#include "ops/multiply.h"
#include "ops/quantized_product.h"
#include "ops/operations.h"
// clang-format on
}  // namespace sash::neon
SASH_END_TARGET
