#include "paths/prelude.h"

SASH_BEGIN_TARGET("avx2,fma,f16c,bmi2,avxvnni")
#define SASH_VNNI

namespace sash::avx_vnni {
// clang-format off
#include "isa/avx2.h"
#include "ops/vector.h"
#include "ops/quantized_product.h"
// clang-format on
}  // namespace sash::avx_vnni
SASH_END_TARGET
