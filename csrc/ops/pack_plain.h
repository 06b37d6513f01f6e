// Packs plain keys and values for attention, 16 positions at a time, in the layout of write_pages.

template <int kStep, int... kLane>
SASH_INLINE void transpose(Vec (&rows)[kLanes], std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kStep > 0) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i & kStep) continue;
      const Vec a = rows[i], b = rows[i + kStep];
      rows[i] = __builtin_shufflevector(a, b, (kLane & kStep ? kLanes + kLane - kStep : kLane)...);
      rows[i + kStep] =
          __builtin_shufflevector(a, b, (kLane & kStep ? kLanes + kLane : kLane + kStep)...);
    }
    transpose<kStep / 2>(rows, lanes);
  }
}

// Packs one head's keys and values into 16 slots of a page, from `slot` on.
// The rows have whole vectors of features, and `ahead` elements later come the next ones to pack.
template <class T>
void pack_slots(const T* const (&keys)[kPanel], const T* const (&values)[kPanel], Index ahead,
                Index size, Index slot, T* page_keys, T* page_values) {
  // A pair of bfloat16 moves as one float.
  using Lane = std::conditional_t<kPair<T> == 2, float, T>;
  const auto lanes_at = [](auto* at) { return reinterpret_cast<Lane*>(const_cast<T*>(at)); };
  for (Index column = 0; column < kPanel; column += kLanes) {
    for (Index d = 0; d < size; d += kLanes * kPair<T>) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) block[i] = load(lanes_at(keys[column + i] + d));
      transpose<kLanes / 2>(block, std::make_integer_sequence<int, kLanes>{});
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i)
        store(lanes_at(page_keys + slot * size + d * kPanel) + i * kPanel + column, block[i]);
    }
  }
  for (Index i = 0; i < kPanel; i += kPair<T>) {
    for (Index d = 0; d < size; d += kPanel) {
      T* const to = page_values + d * kPage + (slot + i) * kPanel;
#pragma GCC unroll 2
      for (Index row = i; row < i + kPair<T>; ++row)
        prefetch(keys[row] + d, ahead), prefetch(values[row] + d, ahead);
      if constexpr (kPair<T> == 1) {
        std::memcpy(to, values[i] + d, kPanel * sizeof(T));
      } else {
        for (Index lane = 0; lane < kPanel; lane += kLanes) {
          const auto bits = [&](Index row) { return Bits(load(values[row] + d + lane)); };
          store(lanes_at(to) + lane, Vec(bits(i) >> 16 | bits(i + 1)));
        }
      }
    }
  }
}

// Packs the `wanted` positions of one sequence's head into `pages`, which hold one segment of one
// head. Zeros fill up whole steps of depth: a NaN outside the window would survive its zero weight.
template <class T>
void pack_positions(const PlainKeys& plain, Index sequence, Index head, Bounds wanted,
                    const Pages& pages) {
  constexpr Index kStep = std::max(kPanel, Multiplier<T>::kDepthStep);
  static constexpr T kZeros[kMaxHeadSize] = {};
  const Index size = pages.padded_size, length = plain.keys.tokens;
  const Heads* const sources[] = {&plain.keys, &plain.values};
  const T* const firsts[] = {plain.keys.at<T>(sequence * length, head),
                             plain.values.at<T>(sequence * length, head)};
  for (Index at = round_down(wanted.begin, kStep); at < round_up(wanted.end, kStep); at += kPanel) {
    const T* rows[2][kPanel];
    T padded[2][kPanel][kMaxHeadSize];
    for (int kind = 0; kind < 2; ++kind) {
      for (Index i = 0, token = at; i < kPanel; ++i, ++token) {
        const T*& row = rows[kind][i];
        const bool is_wanted = wanted.begin <= token && token < wanted.end;
        row = is_wanted ? firsts[kind] + token * sources[kind]->token_stride : kZeros;
        if (pages.head_size == size) continue;
        std::fill(std::copy_n(row, pages.head_size, padded[kind][i]), padded[kind][i] + size, T{});
        row = padded[kind][i];
      }
    }
    const Index page = at / kPage % kPagesInSegment;
    pack_slots(rows[0], rows[1], kPanel * plain.keys.token_stride, size, at % kPage,
               pages.keys<T>(page, 0), pages.values<T>(page, 0));
  }
}
