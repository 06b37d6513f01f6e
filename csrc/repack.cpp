#include "repack.h"

#include <array>
#include <cstring>

namespace sash {
namespace {

using Byte = std::uint8_t;

std::uint16_t half_at(const Byte* from) { return from[0] | from[1] << 8; }

// Files keep bit fields in runs of `kRun` bytes: the lowest field of each byte, then the next, and
// so on. This reads `kCount` fields into the bits of `to` from `kPlace` up.
template <int kBits, int kRun, int kCount, int kPlace = 0>
void read_fields(const Byte* __restrict from, Byte* __restrict to) {
  constexpr int kFields = 8 / kBits;
#pragma GCC unroll 16
  for (int run = 0; run < kCount / kRun; ++run) {
    for (int i = 0; i < kRun; ++i) {
      const int field = from[run / kFields * kRun + i] >> (run % kFields * kBits);
      to[run * kRun + i] = (kPlace ? to[run * kRun + i] : 0) | (field & ((1 << kBits) - 1))
                                                                   << kPlace;
    }
  }
}

// Q5_0 and Q5_1 keep the fifth bits of a group's codes in order, in four bytes.
void add_fifth_bits(const Byte* from, Byte* codes) {
  using Bytes [[gnu::vector_size(16)]] = Byte;
  using Halves [[gnu::vector_size(16)]] = std::uint64_t;
  for (int i = 0; i < 4; i += 2, codes += 16) {
    constexpr std::uint64_t kEachByte = 0x0101010101010101, kEachBit = 0x8040201008040201;
    const Halves bits = Halves{from[i] * kEachByte, from[i + 1] * kEachByte} & kEachBit;
    Bytes low;
    std::memcpy(&low, codes, sizeof low);
    low |= Bytes(Bytes(bits) != 0) & 16;
    std::memcpy(codes, &low, sizeof low);
  }
}

// Q4_K and Q5_K have eight 6-bit factors for the scale and eight for the minimum, in 12 bytes. The
// last four of each borrow the top bits of the bytes that hold the first four.
void read_six_bit_factors(const Byte* from, Byte* to) {
  for (int kind = 0; kind < 2; ++kind) {
    for (int i = 0; i < 4; ++i) {
      const Byte first = from[4 * kind + i];
      to[8 * kind + i] = first & 63;
      to[8 * kind + 4 + i] = (from[8 + i] >> (4 * kind) & 15) | first >> 6 << 4;
    }
  }
}

template <Format kFormat>
void read_block(const Byte* from, bool paired, RowBlock& block) {
  using enum Format;
  constexpr Layout kLayout = layout_of(kFormat);
  const Byte* const end = from + kLayout.file_bytes;
  Byte *const codes = block.codes, *const factors = block.factors;

  const bool scales_come_last = kFormat == kQ2_K || kFormat == kQ3_K || kFormat == kQ6_K;
  const Byte* scales = scales_come_last ? end - 2 * (1 + kLayout.has_minimum) : from;
  block.scale = kLayout.exponent_scale ? *scales : half_at(scales);
  if (kLayout.has_minimum) {
    // The blocks of 256 subtract their minimum.
    block.minimum = half_at(scales + 2) ^ (kLayout.groups > 1 ? 0x8000 : 0);
  }

  if constexpr (kFormat == kQ8_0) {
    for (int i = 0; i < kGroup; ++i) codes[i] = from[2 + i] ^ 128;
  } else if constexpr (kLayout.groups == 1) {
    paired ? read_fields<4, 1, 32>(end - 16, codes) : read_fields<4, 16, 32>(end - 16, codes);
    if (kLayout.bits == 5) add_fifth_bits(end - 20, codes);
  } else if constexpr (kFormat == kQ2_K) {
    read_fields<4, 16, 32>(from, factors);
    read_fields<2, 32, 256>(from + 16, codes);
  } else if constexpr (kFormat == kQ3_K) {
    read_fields<2, 32, 256>(from + 32, codes);
    read_fields<1, 32, 256, 2>(from, codes);
    read_fields<4, 8, 16>(from + 96, factors);
    read_fields<2, 4, 16, 4>(from + 104, factors);
  } else if constexpr (kFormat == kQ4_K || kFormat == kQ5_K) {
    read_six_bit_factors(from + 4, factors);
    read_fields<4, 32, 256>(end - 128, codes);
    if (kLayout.bits == 5) read_fields<1, 32, 256, 4>(from + 16, codes);
  } else if constexpr (kFormat == kQ6_K) {
    read_fields<4, 64, 256>(from, codes);
    read_fields<2, 32, 256, 4>(from + 128, codes);
    for (int i = 0; i < 16; ++i) factors[i] = from[192 + i] ^ 128;
  } else {
    static_assert(kFormat == kIq4Xs);
    read_fields<4, 1, 8>(from + 4, factors);
    read_fields<2, 1, 8, 4>(from + 2, factors);
    read_fields<4, 16, 256>(from + 8, codes);
  }
}

// A word of each of four consecutive rows, which lie side by side in a panel.
constexpr int kRows = 4;
using Words [[gnu::vector_size(4 * kRows)]] = std::uint32_t;

// Gives four consecutive quads of codes, from `first` on.
std::array<Words, 4> quads_of(const RowBlock* const (&blocks)[kRows], int first) {
  Words rows[kRows], pairs[4];
  for (int row = 0; row < kRows; ++row) std::memcpy(&rows[row], blocks[row]->codes + first, 16);
  for (int i = 0; i < 4; i += 2) {
    pairs[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 4, 1, 5);
    pairs[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 6, 3, 7);
  }
  return {__builtin_shufflevector(pairs[0], pairs[2], 0, 1, 4, 5),
          __builtin_shufflevector(pairs[0], pairs[2], 2, 3, 6, 7),
          __builtin_shufflevector(pairs[1], pairs[3], 0, 1, 4, 5),
          __builtin_shufflevector(pairs[1], pairs[3], 2, 3, 6, 7)};
}

// Writes one to four rows' blocks.
template <Format kFormat>
void write_blocks(const RowBlock* given, Index count, Byte* to, Index column) {
  const RowBlock* blocks[kRows];  // lanes past the last row repeat it, and are not stored
  for (Index row = 0; row < kRows; ++row) blocks[row] = given + std::min(row, count - 1);
  constexpr Layout kLayout = layout_of(kFormat);
  constexpr int kScaleBytes = kLayout.minimums() / kPanel;
  for (Index row = 0; row < count; ++row) {
    std::memcpy(to + (column + row) * kScaleBytes, &blocks[row]->scale, kScaleBytes);
    if (kLayout.has_minimum)
      std::memcpy(to + kLayout.minimums() + (column + row) * 2, &blocks[row]->minimum, 2);
  }
  to += kLayout.factors() + column * 4;
  const auto put = [&](Words words) {
    count == kRows ? std::memcpy(to, &words, sizeof words) : std::memcpy(to, &words, 4 * count);
    to += kWordBytes;
  };

  constexpr int kFactorWords = (kLayout.codes(0) - kLayout.factors()) / kWordBytes;
  if constexpr (kFactorWords > 0) {
    Words words[kFactorWords + 1] = {};
    constexpr int kFactors = kLayout.spans() * (1 + kLayout.has_minimum);
#pragma GCC unroll 32
    for (int i = 0; i < kFactors; ++i) {
      const int bit = i * kLayout.factor_bits;
      const Words field = {blocks[0]->factors[i], blocks[1]->factors[i], blocks[2]->factors[i],
                           blocks[3]->factors[i]};
      words[bit / 32] |= field << bit % 32;
      if (bit % 32 + kLayout.factor_bits > 32) words[bit / 32 + 1] |= field >> (32 - bit % 32);
    }
    std::for_each(words, words + kFactorWords, put);
  }
  for (int group = 0; group < kLayout.groups; ++group) {
    const std::array<Words, 4> halves[] = {quads_of(blocks, group * kGroup),
                                           quads_of(blocks, group * kGroup + 16)};
    Words words[kLayout.bits] = {};
#pragma GCC unroll 8
    for (int quad = 0; quad < kGroup / 4; ++quad) {
#pragma GCC unroll 4
      for (int plane = 1; plane <= 8; plane *= 2) {
        if (!(kLayout.bits & plane)) continue;
        const auto [word, shift, place] = field_of(kLayout.bits, plane, quad);
        const std::uint32_t mask = ((1u << plane) - 1) * 0x01010101;
        words[word] |= (halves[quad / 4][quad % 4] >> place & mask) << shift;
      }
    }
    std::ranges::for_each(words, put);
  }
}

}  // namespace

void put_block(const Matrix& matrix, Index output, Index group, const RowBlock& block) {
  with_format(matrix.format, [&]<Format kFormat> {
    write_blocks<kFormat>(&block, 1, matrix.block_of(output, group), output % kPanel);
  });
}

void repack_rows(const Matrix& matrix, Slab slab) {
  with_format(matrix.format, [&]<Format kFormat> {
    constexpr Layout kLayout = layout_of(kFormat);
    const bool paired = kFormat == Format::kMxfp4 && matrix.format == Format::kMxfp4Paired;
    for (Index first = 0, count; first < slab.rows; first += count) {
      const Index output = slab.first_output + first;
      count = std::min(kRows - output % kRows, slab.rows - first);
      const Byte* from = reinterpret_cast<const Byte*>(slab.data) + first * slab.row_bytes;
      Byte* to = matrix.block_of(output, 0);
      for (Index i = 0; i < matrix.depth / kGroup / kLayout.groups; ++i) {
        RowBlock blocks[kRows];
        for (Index row = 0; row < count; ++row)
          read_block<kFormat>(from + row * slab.row_bytes, paired, blocks[row]);
        write_blocks<kFormat>(blocks, count, to, output % kPanel);
        from += kLayout.file_bytes, to += kLayout.bytes();
      }
    }
  });
}

void append_row(const Matrix& from, Index output, Matrix& to) {
  const Index target = to.outputs++;
  // Every part of a panel is a series of lines, with an element for each of its rows.
  const auto copy = [&]<class Element>(Element, const Byte* source, Byte* place, Index bytes) {
    if (target % kPanel == 0) std::memset(place, 0, bytes);
    for (Index line = 0; line < bytes; line += kPanel * sizeof(Element)) {
      std::memcpy(place + line + target % kPanel * sizeof(Element),
                  source + line + output % kPanel * sizeof(Element), sizeof(Element));
    }
  };
  if (!is_quantized(from.format)) {
    const Index size = from.format == Format::kFloat32 ? 4 : 2, bytes = kPanel * from.depth * size;
    const Byte* const source = static_cast<const Byte*>(from.data) + output / kPanel * bytes;
    Byte* const place = static_cast<Byte*>(to.data) + target / kPanel * bytes;
    if (from.format == Format::kFloat16) return copy(std::uint16_t{}, source, place, bytes);
    return copy(std::uint32_t{}, source, place, bytes);  // a float, or a pair of bfloat16
  }
  const Layout& layout = layout_of(from.format);
  const Index scales = layout.factors();
  for (Index group = 0; group < from.depth / kGroup; group += layout.groups) {
    const Byte* const source = from.block_of(output, group);
    Byte* const place = to.block_of(target, group);
    layout.exponent_scale ? copy(Byte{}, source, place, scales)
                          : copy(std::uint16_t{}, source, place, scales);
    copy(std::uint32_t{}, source + scales, place + scales, layout.bytes() - scales);
  }
}

}  // namespace sash
