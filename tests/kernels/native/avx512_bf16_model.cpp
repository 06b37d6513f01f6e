// The avx512_bf16 path, with its VNNI products, for any processor.
#include <cstdlib>

#include "paths/prelude.h"

#define SASH_VNNI

namespace sash::avx512_bf16_model {
// clang-format off
#include "avx512_model.h"
#include "isa/avx512.h"
#include "ops/vector.h"
#include "ops/multiply.h"
#include "isa/avx512_bf16.h"
#include "ops/quantized_product.h"
#include "ops/operations.h"
// clang-format on
}  // namespace sash::avx512_bf16_model
