#include "paths/prelude.h"

SASH_BEGIN_TARGET("avx2,fma,f16c,bmi2,avx512f,avx512vl,avx512bw,avx512dq,avx512bf16")

namespace sash::avx512_bf16 {
// clang-format off
#include "isa/avx512.h"
#include "ops/vector.h"
#include "ops/multiply.h"
#include "isa/avx512_bf16.h"
#include "ops/operations.h"
// clang-format on
}  // namespace sash::avx512_bf16
SASH_END_TARGET
