// How a weight matrix is stored.
//
// Every quantized format is one formula with other widths:
//
//   weight = scale * factor * (code - zero) + minimum * minimum_factor
//
// A block of one row has a scale, and perhaps a minimum. In the formats with blocks of 256, each
// span of 16 or 32 weights also has small integer factors for the two.
//
// In memory, the same block of a panel's 16 rows lies together, in the bits that the file spends:
//
//   16 scales | 16 minimums | words of factors | for each group of 32 weights, `bits` words of
//   codes
//
// A word is 32 bits for each of the 16 rows. A row's factors are a stream of bit fields. A word of
// codes has a byte for each of a quad, four consecutive weights, which is what vpdpbusd multiplies.
// Codes are cut into planes of 8, 4, 2 or 1 bits, and a plane's bytes hold as many quads as fit. So
// shifts and masks alone unpack them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sash {

// clang-format off
enum class Format {
  kFloat32, kBFloat16, kFloat16,
  kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kIq4Nl, kIq4Xs, kMxfp4,
  kMxfp4Paired,  // differs from kMxfp4 only in a file
};

// The values of codes that are not evenly spaced, plus their format's `zero`.
constexpr std::uint8_t kIq4Values[16] = {
    1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
constexpr std::uint8_t kFp4TimesTwo[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
// clang-format on

constexpr int kGroup = 32, kMaxGroups = 8;  // in a block
constexpr int kWordBytes = 64;

constexpr bool is_quantized(Format format) { return format > Format::kFloat16; }

struct Layout {
  const char* name;
  int file_bytes;  // of one row's block
  int bits, zero = 0;
  bool has_minimum = false;
  int groups = 1, span = kGroup, factor_bits = 0, factor_zero = 0;
  bool looks_up = false;        // in kIq4Values, or in kFp4TimesTwo if the scale is an exponent
  bool exponent_scale = false;  // E8M0, and not float16

  constexpr int spans() const { return groups * kGroup / span; }
  constexpr int largest_value() const {
    return !looks_up ? (1 << bits) - 1 : exponent_scale ? 24 : 241;
  }
  // Offsets in a panel's block.
  constexpr int minimums() const { return exponent_scale ? 16 : 32; }
  constexpr int factors() const { return minimums() + (has_minimum ? 32 : 0); }
  constexpr int codes(int group) const {
    const int factor_words = (spans() * (1 + has_minimum) * factor_bits + 31) / 32;
    return factors() + (factor_words + group * bits) * kWordBytes;
  }
  constexpr int bytes() const { return codes(groups); }
};

// clang-format off
constexpr Layout kLayouts[] = {
    // name  bytes bits zero  minimum groups span factor bits, zero
    {"Q8_0",    34, 8, 128},
    {"Q4_0",    18, 4,   8},
    {"Q4_1",    20, 4,   0, true},
    {"Q5_0",    22, 5,  16},
    {"Q5_1",    24, 5,   0, true},
    {"Q2_K",    84, 2,   0, true,  8, 16, 4,   0},
    {"Q3_K",   110, 3,   4, false, 8, 16, 6,  32},
    {"Q4_K",   144, 4,   0, true,  8, 32, 6,   0},
    {"Q5_K",   176, 5,   0, true,  8, 32, 6,   0},
    {"Q6_K",   210, 6,  32, false, 8, 16, 8, 128},
    {"IQ4_NL",  18, 4, 128, false, 1, 32, 0,   0, true},
    {"IQ4_XS", 136, 4, 128, false, 8, 32, 6,  32, true},
    {"MXFP4",   17, 4,  12, false, 1, 32, 0,   0, true, true},
};
// clang-format on

static_assert(std::ranges::none_of(kLayouts, [](Layout x) { return x.has_minimum && x.zero; }));

constexpr const Layout& layout_of(Format format) {
  return kLayouts[int(std::min(format, Format::kMxfp4)) - int(Format::kQ8_0)];
}

// Where one plane of a quad's codes lies. The widest plane has the lowest bits, and comes first.
struct Field {
  int word, shift;  // among the group's words
  int place;        // of its lowest bit, in the code
};
constexpr Field field_of(int bits, int plane, int quad) {
  const int place = bits & -(2 * plane);
  return {place + quad / (8 / plane), quad % (8 / plane) * plane, place};
}

// Calls body.operator()<format>(), turning a quantized format into a template argument.
template <Format kFormat = Format::kQ8_0, class Body>
void with_format(Format format, const Body& body) {
  if constexpr (kFormat < Format::kMxfp4) {
    if (format != kFormat)
      return with_format<static_cast<Format>(static_cast<int>(kFormat) + 1)>(format, body);
  }
  body.template operator()<kFormat>();
}

}  // namespace sash
