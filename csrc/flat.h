// The thin form's planes, which hold one channel each as rows of pixels, and what is done to them in place.
#pragma once

#include <algorithm>

#include "simd.h"

namespace qk::QK_SET {

// A plane for each channel of some groups: first for each part, and after a mix for each real convolution.
struct Flat {
  float* data;
  Index slots, channels;

  float* at(Index part, Index channel) const { return data + (part * channels + channel) * slots; }
};

// A product's matrix, applied in place across flat planes.
template <int PARTS, int RANK>
class PlaneMixer {
 public:
  explicit PlaneMixer(const Mix& matrix) {
    for (int k = 0; k < RANK; ++k)
      for (int part = 0; part < PARTS; ++part)
        matrix_[k][part] = matrix[k][part], identity_ &= matrix[k][part] == (k == part);
  }

  // From parts to real convolutions. Adds each plane's values to its own of `sums`, if there are any.
  __attribute__((noinline)) void spread(const Flat planes, Vec* sums) const {
    if (identity_ && !sums) return;
    for (Index c = 0; c < planes.channels; ++c) {
      Vec sum[PARTS]{};
      apply<PARTS, RANK>(planes, c, [&](const Vec(&v)[PARTS], auto k) QK_LAMBDA {
        sum[k % PARTS] += k < PARTS ? v[k % PARTS] : Vec{};
        return weigh(v, [&](int part) QK_LAMBDA { return matrix_[k][part]; });
      });
      for (int part = 0; sums && part < PARTS; ++part) sums[part * planes.channels + c] += sum[part];
    }
  }

  // The transpose, plus bias(part, channel).
  template <class F>
  __attribute__((noinline)) void collect(const Flat planes, F bias) const {
    for (Index c = 0; c < planes.channels; ++c) {
      float added[PARTS];
      for (int part = 0; part < PARTS; ++part) added[part] = bias(part, c);
      if (identity_ && std::count(added, added + PARTS, 0.f) == PARTS) continue;
      apply<RANK, PARTS>(planes, c, [&](const Vec(&v)[RANK], auto part) QK_LAMBDA {
        return weigh(v, [&](int k) QK_LAMBDA { return matrix_[k][part]; }) + added[part];
      });
    }
  }

 private:
  template <int N, class F>
  static QK_INLINE Vec weigh(const Vec (&v)[N], F scale) {
    Vec sum = scale(0) * v[0];
    unroll<N - 1>([&](auto i) QK_LAMBDA { sum += scale(i + 1) * v[i + 1]; });
    return sum;
  }

  // Replaces one channel's FROM planes with TO planes of f(the values at a slot, the new plane's number).
  template <int FROM, int TO, class F>
  static QK_INLINE void apply(const Flat& planes, Index channel, F f) {
    const Index apart = planes.channels * planes.slots / LANES;
    for (Vec *at = reinterpret_cast<Vec*>(planes.at(0, channel)), *end = at + planes.slots / LANES; at != end;
         ++at) {
      Vec v[FROM];
      unroll<FROM>([&](auto i) QK_LAMBDA { v[i] = at[i * apart]; });
      unroll<TO>([&](auto i) QK_LAMBDA { at[i * apart] = f(v, i); });
    }
  }

  float matrix_[RANK][PARTS];
  bool identity_ = true;
};

// Sorts the slots of each part's planes by their number modulo PHASES, or undoes that.
template <int PHASES, bool UNDO>
void sort_phases(const Flat& planes, Index parts, Vec* spare) {
  const Index length = planes.slots / LANES / PHASES;
  for (Index c = 0; c < parts * planes.channels; ++c) {
    Vec* const plane = reinterpret_cast<Vec*>(planes.at(0, c));
    std::copy_n(plane, PHASES * length, spare);
    for (Index i = 0; i < length; ++i) {
      Vec v[PHASES];
      unroll<PHASES>([&](auto p) QK_LAMBDA { v[p] = spare[UNDO ? p * length + i : i * PHASES + p]; });
      UNDO ? interleave(v) : separate(v);
      unroll<PHASES>([&](auto p) QK_LAMBDA { plane[UNDO ? i * PHASES + p : p * length + i] = v[p]; });
    }
  }
}

template <bool UNDO>
void sort_phases(Index phases, const Flat& planes, Index parts, Vec* spare) {
  if (phases == 2) sort_phases<2, UNDO>(planes, parts, spare);
  if (phases == 4) sort_phases<4, UNDO>(planes, parts, spare);
}

}  // namespace qk::QK_SET
