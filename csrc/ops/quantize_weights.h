// Rounds weights to Q8_0 or Q4_0, for the option `quantize`.

// Quantizes one group and returns its scale. Tries nine step sizes near the one that maps the
// largest magnitude to the most negative code, refits each scale by least squares, and keeps the
// best. Errors are weighted by |weight|: an unweighted fit shrinks the large weights, which hurts
// the model more than not fitting at all.
inline float quantize_group(const float* weights, bool is_int8, std::uint8_t* codes) {
  const float levels = is_int8 ? 128 : 8;
  Vec high{}, low{};
  for (Index i = 0; i < kGroup; i += kLanes) {
    high = max(high, load(weights + i));
    low = max(low, -load(weights + i));
  }
  const float top = max_lanes(high), bottom = max_lanes(low);
  const float peak = top > bottom ? top : -std::max(bottom, 1e-30f);
  const auto quantize = [&](Index i, float inverse) {
    return max(splat(-levels), at_most(nearest(load(weights + i) * inverse), levels - 1));
  };
  float best_error = kInfinity, scale = 0, best_inverse = 0;
  for (int trial = 0; trial < 9; ++trial) {
    const float steps = is_int8 ? levels - trial : levels + 1 - 0.25f * trial;
    const float inverse = -steps / peak, step = -peak / steps;
    Vec errors{}, cross{}, squares{};
    for (Index i = 0; i < kGroup; i += kLanes) {
      const Vec weight = load(weights + i), code = quantize(i, inverse);
      const Vec magnitude = max(weight, -weight), error = weight - code * step;
      errors = fma(magnitude * error, error, errors);
      cross = fma(magnitude * code, error, cross);
      squares = fma(magnitude * code, code, squares);
    }
    const float product = sum_lanes(cross),
                correction = product / std::max(1e-30f, sum_lanes(squares));
    const float fit_error = sum_lanes(errors) - product * correction;
    if (!(fit_error >= best_error))
      best_error = fit_error, scale = step + correction, best_inverse = inverse;
  }
  std::uint16_t wide[kGroup];
  for (Index i = 0; i < kGroup; i += kLanes)
    write_lanes(wide + i, to_integers(quantize(i, best_inverse) + levels), kLanes);
  std::copy_n(wide, kGroup, codes);
  return scale;
}

template <class T>
void quantize_row(const Matrix& matrix, Index output, const T* row) {
  for (Index group = 0; group < matrix.depth / kGroup; ++group) {
    float weights[kGroup] = {};
    convert(row + group * kGroup, weights, std::min<Index>(kGroup, matrix.inputs - group * kGroup));
    RowBlock block;
    block.scale =
        to_half(splat(quantize_group(weights, matrix.format == Format::kQ8_0, block.codes)))[0];
    put_block(matrix, output, group, block);
  }
}
