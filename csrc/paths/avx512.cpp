#include "paths/prelude.h"

SASH_BEGIN_TARGET("avx2,fma,f16c,bmi2,avx512f,avx512vl,avx512bw,avx512dq")

namespace sash::avx512 {
// clang-format off
#include "isa/avx512.h"
#include "ops/vector.h"
#include "ops/multiply.h"
#include "ops/quantized_product.h"
#include "ops/operations.h"
// clang-format on
}  // namespace sash::avx512
SASH_END_TARGET
