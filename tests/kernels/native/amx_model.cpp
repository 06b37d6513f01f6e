// The amx path for any processor: the same code over a scalar model of the tile instructions.
#include <cstdlib>

#include "paths/prelude.h"

namespace sash::amx_model {

// A misuse that would fault on the processor aborts here.
struct TileState {
  bool configured = false;
  std::uint32_t tiles[8][16][16];
  auto& operator[](int tile) {
    if (!configured) std::abort();
    return tiles[tile];
  }
};
thread_local TileState state;

// Only palette 1 with eight whole tiles is modelled.
void configure_tiles(const void* configuration) {
  std::uint8_t expected[64] = {1};
  for (int tile = 0; tile < 8; ++tile) {
    expected[16 + 2 * tile] = 64;
    expected[48 + tile] = 16;
  }
  if (std::memcmp(configuration, expected, sizeof expected) != 0) std::abort();
  state = {true, {}};
}

void release_tiles() { state.configured = false; }

template <int kTile>
void zero_tile() {
  std::memset(state[kTile], 0, sizeof state[kTile]);
}

template <int kTile>
void load_tile(const void* from, Index row_bytes) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(state[kTile][row], static_cast<const char*>(from) + row * row_bytes, 64);
  }
}

template <int kTile>
void store_tile(void* to, Index row_bytes) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(static_cast<char*>(to) + row * row_bytes, state[kTile][row], 64);
  }
}

// One instruction sums its 32 terms first, then adds that to the tile. So, as on real hardware,
// rounding depends on how the terms are divided among instructions.
[[gnu::no_sanitize("address", "undefined"), gnu::optimize("O3")]] void add_product(
    std::uint32_t (&sums)[16][16], const std::uint32_t (&left)[16][16],
    const std::uint32_t (&right)[16][16]) {
  for (int m = 0; m < 16; ++m) {
    float even[16] = {}, odd[16] = {};
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 16; ++n) {
        const std::uint32_t a = left[m][k], b = right[k][n], high = 0xffff0000;
        even[n] += __builtin_bit_cast(float, a << 16) * __builtin_bit_cast(float, b << 16);
        odd[n] += __builtin_bit_cast(float, a& high) * __builtin_bit_cast(float, b& high);
      }
    }
    for (int n = 0; n < 16; ++n) {
      const float sum = __builtin_bit_cast(float, sums[m][n]) + (even[n] + odd[n]);
      sums[m][n] = __builtin_bit_cast(std::uint32_t, sum);
    }
  }
}

template <int kSum, int kLeft, int kRight>
void multiply_tiles() {
  static_assert(kSum != kLeft && kSum != kRight && kLeft != kRight);
  add_product(state[kSum], state[kLeft], state[kRight]);
}

// clang-format off
#include "avx512_model.h"
#include "isa/avx512.h"
#include "ops/vector.h"
#include "ops/multiply.h"
#include "isa/avx512_bf16.h"
#include "isa/amx.h"
#include "ops/operations.h"
// clang-format on

}  // namespace sash::amx_model
