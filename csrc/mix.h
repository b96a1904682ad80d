// A product's matrices, applied to the parts inside a vector.
#pragma once

#include "simd.h"

namespace qk::QK_SET {

// In each of these, `spread` applies the matrix, from parts to sheets, and `collect` applies its transpose.
struct Unmixed {
  static constexpr int SHEETS = 1;
  QK_INLINE void spread(Vec v, Vec* to, Index) const { *to = v; }
  QK_INLINE Vec collect(const Vec* from, Index) const { return *from; }
};

// Any 4×4 matrix.
struct Mixed {
  static constexpr int SHEETS = 1;
  Vec scales[4];  // lane r of scales[j] is matrix[r][r ^ j]

  template <int J>
  static QK_INLINE Vec flip(Vec v) {
    return shuffle<Flip<J>>(v, v);
  }
  QK_INLINE void spread(Vec v, Vec* to, Index) const {
    *to = scales[0] * v + scales[1] * flip<1>(v) + scales[2] * flip<2>(v) + scales[3] * flip<3>(v);
  }
  QK_INLINE Vec collect(const Vec* from, Index) const {
    const Vec v = *from;
    return (flip<1>(scales[1] * v) + scales[0] * v) + (flip<2>(scales[2] * v) + flip<3>(scales[3] * v));
  }
};

// Any four rows, and then four that each pick and scale a different part, as in Hamilton's eight products.
struct MixedAndPicked {
  static constexpr int SHEETS = 2;
  Mixed mixed;
  Bits picks, inverse;
  Vec scale;

  QK_INLINE void spread(Vec v, Vec* to, Index sheet) const {
    mixed.spread(v, to, sheet);
    to[sheet] = scale * permute(v, picks);
  }
  QK_INLINE Vec collect(const Vec* from, Index sheet) const {
    return mixed.collect(from, sheet) + permute(scale * from[sheet], inverse);
  }
};

class Mixer {
 public:
  Mixer() = default;  // the identity
  explicit Mixer(const Mix& matrix) : rank_(matrix.size()) {
    if (rank_ == 1) return;
    for (int lane = 0; lane < LANES; ++lane)
      for (int row = lane % 4, j = 0; j < 4; ++j) {
        mix_.mixed.scales[j][lane] = matrix[row][row ^ j];
        identity_ &= matrix[row][j] == (row == j);
        if (rank_ == 8 && matrix[4 + row][j])
          mix_.picks[lane] = lane - row + j, mix_.inverse[lane - row + j] = lane,
          mix_.scale[lane] = matrix[4 + row][j];
      }
  }

  // Calls `f` with the cheapest of the types above.
  template <int PARTS, class F>
  QK_INLINE void visit(F f) const {
    if constexpr (PARTS > 1) {
      if (rank_ == 8) return f(mix_);
      if (!identity_) return f(mix_.mixed);
    }
    f(Unmixed{});
  }

 private:
  int rank_ = 1;
  bool identity_ = true;
  MixedAndPicked mix_{};
};

}  // namespace qk::QK_SET
