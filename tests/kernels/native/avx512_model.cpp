// The avx512 path for any processor.
#include <cstdlib>

#include "paths/prelude.h"

namespace sash::avx512_model {
// clang-format off
#include "avx512_model.h"
#include "isa/avx512.h"
#include "ops/vector.h"
#include "ops/multiply.h"
#include "ops/quantized_product.h"
#include "ops/operations.h"
// clang-format on
}  // namespace sash::avx512_model
