#include <algorithm>
#include <numbers>
#include <stdexcept>
#include <utility>

#include "records.h"

namespace sash {
namespace {

// Angles are formed in double precision, because float32 ones drift with the position. libm would
// take 2% of a small model's prefill; this loop vectorises.
void fill_rotation(double position, const double* frequencies, Index pairs, float* out) {
  constexpr double kRounder = 0x1.8p52;
  for (Index i = 0; i < pairs; ++i) {
    const double turns = position * frequencies[i] * (0.5 * std::numbers::inv_pi);
    const double quarter = (turns - (turns + kRounder - kRounder)) * (0.5 * std::numbers::pi);
    double cos = 1, sin = 1;
#pragma GCC unroll 6
    for (int n = 12; n > 0; n -= 2) {
      cos = 1 - cos * quarter * quarter * (1.0 / (n * (n - 1)));
      sin = 1 - sin * quarter * quarter * (1.0 / (n * (n + 1)));
    }
    sin *= quarter;
    const double half_cos = cos * cos - sin * sin, half_sin = 2 * sin * cos;
    out[i] = static_cast<float>(half_cos * half_cos - half_sin * half_sin);
    out[pairs + i] = static_cast<float>(2 * half_sin * half_cos);
  }
}

}  // namespace

Batch::Batch(std::vector<Span> given, Index back, const std::vector<double>& frequencies)
    : spans(std::move(given)), back(back), rotary_pairs(std::ssize(frequencies)) {
  for (Span& span : spans) {
    if (span.position < 0 || span.count < 1 || back < 0) {
      throw std::invalid_argument("a span is empty, or a position or window is negative");
    }
    span.first_row = rows;
    rows += span.count;
  }
  if (rotary_pairs == 0) return;
  rotation.resize(rows * 2 * rotary_pairs);
  for (const Span& span : spans) {
    for (Index i = 0; i < span.count; ++i) {
      fill_rotation(static_cast<double>(span.position + i), frequencies.data(), rotary_pairs,
                    &rotation[(span.first_row + i) * 2 * rotary_pairs]);
    }
  }
}

void Batch::check(const Pages& pages, Index reach) const {
  if (rotary_pairs != 0 && 2 * rotary_pairs != pages.head_size) {
    throw std::invalid_argument("the rotary frequencies do not match the head size");
  }
  for (const Span& span : spans) {
    const Index first = std::max<Index>(0, span.position - reach) / kPage - span.first_page;
    const Index end = ceil_div(span.end(), kPage) - span.first_page;
    if (first < 0 || end > std::ssize(span.table)) {
      throw std::invalid_argument("a page table does not cover the positions in use");
    }
    for (const Index page : span.table) {
      if (page < 0 || page >= pages.count) {
        throw std::invalid_argument("a page table names a page outside the storage");
      }
    }
  }
}

}  // namespace sash
