#include "paths/prelude.h"

SASH_BEGIN_TARGET("avx2,fma,f16c,bmi2")

namespace sash::avx2 {
// clang-format off
#include "isa/avx2.h"
#include "ops/vector.h"
#include "ops/multiply.h"
#include "ops/quantized_product.h"
#include "ops/operations.h"
// clang-format on
}  // namespace sash::avx2
SASH_END_TARGET
