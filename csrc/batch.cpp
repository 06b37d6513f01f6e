#include <algorithm>
#include <limits>
#include <numbers>
#include <stdexcept>
#include <utility>

#include "records.h"

namespace sash {
namespace {

// Writes the RoPE cosines and sines of one position. Angles are doubles because float32 loses
// precision as the position grows. A Taylor series at a quarter of the angle, doubled twice,
// replaces libm, which does not vectorise and would take 2% of a small model's prefill.
void fill_rotation(double position, const double* frequencies, Index pairs, float* cosines,
                   float* sines) {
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
    cosines[i] = static_cast<float>(half_cos * half_cos - half_sin * half_sin);
    sines[i] = static_cast<float>(2 * half_sin * half_cos);
  }
}

}  // namespace

Batch::Batch(std::vector<Span> row_spans, std::vector<Bounds> row_bounds,
             const std::vector<double>& frequencies, Index columns)
    : spans(std::move(row_spans)), bounds(std::move(row_bounds)) {
  number_rows();
  if (std::ssize(bounds) != rows) throw std::invalid_argument("each row needs its bounds");
  for (const Span& span : spans) {
    Bounds last{0, 0};
    for (Index row = span.first_row; row < span.first_row + span.count; last = bounds[row++]) {
      const auto [begin, end] = bounds[row];
      if (begin < last.begin || end < last.end || end < begin) {
        throw std::invalid_argument("the bounds are negative, reversed or decreasing");
      }
    }
  }
  rotate(frequencies, std::numeric_limits<Index>::max(), columns);
}

Batch::Batch(std::vector<Span> row_spans, Index back, const std::vector<double>& frequencies)
    : spans(std::move(row_spans)) {
  number_rows();
  if (back < 0) throw std::invalid_argument("the window is negative");
  bounds.reserve(rows);
  for (const Span& span : spans) {
    for (Index at = span.position; at < span.end(); ++at) {
      bounds.push_back({std::max<Index>(0, at - back), at + 1});
    }
  }
  rotate(frequencies, std::numeric_limits<Index>::max());
}

void Batch::add_anchors(Index first, Index back, const std::vector<std::vector<Index>>& tables,
                        const std::vector<double>& frequencies) {
  std::vector<Span> anchor_spans;
  for (const Span& span : spans) {
    anchor_spans.push_back({0, span.position, span.count, 0, tables.at(anchor_spans.size())});
  }
  std::vector<Bounds> anchor_bounds;
  for (const Bounds seen : bounds) anchor_bounds.push_back({0, std::min(seen.begin, first)});
  anchors = std::make_shared<Batch>(std::move(anchor_spans), std::move(anchor_bounds));
  anchors->rotate(frequencies, first + back);
}

void Batch::number_rows() {
  for (Span& span : spans) {
    if (span.position < 0 || span.count < 1) {
      throw std::invalid_argument("a span is empty, or its position is negative");
    }
    span.first_row = rows;
    rows += span.count;
  }
}

void Batch::rotate(const std::vector<double>& frequencies, Index last_position, Index columns) {
  rotary_pairs = std::ssize(frequencies);
  if (rotary_pairs == 0) return;
  rotation.resize(rows * 2 * rotary_pairs);
  for (const Span& span : spans) {
    for (Index i = 0; i < span.count; ++i) {
      const Index position = std::min(span.position + i, last_position);
      const auto fill = [&](Index at, Index first, Index pairs) {
        float* const cosines = &rotation[(span.first_row + i) * 2 * rotary_pairs + first];
        fill_rotation(double(at), &frequencies[first], pairs, cosines, cosines + rotary_pairs);
      };
      const Index by_column = columns > 0 ? rotary_pairs / 2 : 0;
      if (by_column) fill(position % columns, 0, by_column);
      fill(columns > 0 ? position / columns : position, by_column, rotary_pairs - by_column);
    }
  }
}

void Batch::check(const Pages& pages, bool reading) const {
  if (rotary_pairs != 0 && 2 * rotary_pairs != pages.head_size) {
    throw std::invalid_argument("the rotary frequencies do not match the head size");
  }
  if (reading && anchors) anchors->check(pages, true);
  for (const Span& span : spans) {
    const Index begin = reading ? bounds[span.first_row].begin : span.position;
    const Index end = reading ? bounds[span.first_row + span.count - 1].end : span.end();
    if (begin < end && (begin / kPage < span.first_page ||
                        ceil_div(end, kPage) - span.first_page > std::ssize(span.table))) {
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
