// The avx_vnni path for any processor with AVX2.
#include "paths/prelude.h"

SASH_BEGIN_TARGET("avx2,fma,f16c,bmi2")
#define SASH_VNNI

namespace sash::avx_vnni_model {
inline __m256i _mm256_dpwssd_avx_epi32(__m256i sum, __m256i a, __m256i b) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
}

// The bytes of `a` are unsigned, and those of `b` signed.
inline __m256i _mm256_dpbusd_avx_epi32(__m256i sum, __m256i a, __m256i b) {
  for (const int shift : {8, 0}) {
    sum = _mm256_dpwssd_avx_epi32(sum, _mm256_srli_epi16(_mm256_slli_epi16(a, shift), 8),
                                  _mm256_srai_epi16(_mm256_slli_epi16(b, shift), 8));
  }
  return sum;
}

// clang-format off
#include "isa/avx2.h"
#include "ops/vector.h"
#include "ops/quantized_product.h"
// clang-format on
}  // namespace sash::avx_vnni_model
SASH_END_TARGET
