#include "paths/prelude.h"

SASH_BEGIN_TARGET("avx2,fma,f16c,bmi2,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni")
#define SASH_VNNI

namespace sash::avx512_vnni {
// clang-format off
#include "isa/avx512.h"
#include "ops/vector.h"
#include "ops/quantized_product.h"
// clang-format on
}  // namespace sash::avx512_vnni
SASH_END_TARGET
