// The neon path for any processor, over portable models of the intrinsics that isa/neon.h uses.
#include "paths/prelude.h"

#define SASH_SDOT

namespace sash::neon_model {
namespace generic {
constexpr Index kLanes = 4;
#include "isa/portable.h"
}  // namespace generic

// Macros, because on Arm an argument would find the compiler's own function too.
#define vfmaq_f32(c, a, b) generic::fma(a, b, c)
#define vmovl_u16 generic::extend
#define vcvt_f32_f16 generic::from_half
#define vcvt_f16_f32 generic::to_half
#define vld1q_u8 load_bytes
#define vqtbl1q_u8 look_up_bytes
#define vdotq_s32 dot_bytes
#define vdotq_u32 dot_bytes

using float16x4_t = generic::Shorts;
using int8x16_t [[gnu::vector_size(16)]] = std::int8_t;
using uint8x16_t [[gnu::vector_size(16)]] = std::uint8_t;

inline uint8x16_t load_bytes(const std::uint8_t* from) {
  uint8x16_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return bytes;
}

// An index past the table gives a zero.
[[gnu::noinline]] inline uint8x16_t look_up_bytes(uint8x16_t table, uint8x16_t bytes) {
  for (int i = 0; i < 16; ++i) bytes[i] = bytes[i] < 16 ? table[bytes[i]] : 0;
  return bytes;
}

template <class Sums, class Bytes>
[[gnu::noinline]] Sums dot_bytes(Sums sums, Bytes a, Bytes b) {
  for (int i = 0; i < 16; ++i) sums[i / 4] += a[i] * b[i];
  return sums;
}

// clang-format off
#include "isa/neon.h"
#include "ops/vector.h"
#include "ops/multiply.h"
#include "ops/quantized_product.h"
#include "ops/operations.h"
// clang-format on
}  // namespace sash::neon_model
