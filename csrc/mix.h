// A product's matrices, applied to the parts inside a vector.
#pragma once

#include "simd.h"

namespace qk::QK_SET {

// `spread` applies the matrix, from a pixel's parts to its sheets. `collect` applies the transpose.
struct Unmixed {
  static constexpr int SHEETS = 1;
  QK_INLINE void spread(Vec v, Vec* to, Index) const { *to = v; }
  QK_INLINE Vec collect(const Vec* from, Index) const { return *from; }
};

template <int N>
struct Mixed {
  static constexpr int SHEETS = N;
  Vec scales[N][4];  // lane r of scales[s][j] is matrix[4s + r][r ^ j]

  QK_INLINE void spread(Vec v, Vec* to, Index sheet) const {
    const Vec v1 = shuffle<Flip<1>>(v, v), v2 = shuffle<Flip<2>>(v, v), v3 = shuffle<Flip<3>>(v, v);
    unroll<N>([&](auto s) QK_LAMBDA {
      to[s * sheet] = (scales[s][0] * v + scales[s][1] * v1) + (scales[s][2] * v2 + scales[s][3] * v3);
    });
  }

  QK_INLINE Vec collect(const Vec* from, Index sheet) const {
    Vec terms[4];
    unroll<4>([&](auto j) QK_LAMBDA {
      Vec term = scales[0][j] * from[0];
      if constexpr (N == 2) term += scales[1][j] * from[sheet];
      terms[j] = shuffle<Flip<decltype(j)::value>>(term, term);
    });
    return (terms[0] + terms[1]) + (terms[2] + terms[3]);
  }
};

class Mixer {
 public:
  explicit Mixer(const Mix& matrix) : rank_(matrix.size()) {
    if (rank_ == 1) return;
    for (int row = 0; row < rank_; ++row)
      for (int j = 0; j < 4; ++j) {
        const float scale = matrix[row][row % 4 ^ j];
        identity_ &= rank_ == 4 && scale == (j == 0);
        for (int lane = row % 4; lane < LANES; lane += 4) mixed_.scales[row / 4][j][lane] = scale;
      }
  }

  // Calls `f` with the cheapest of the types above.
  template <int PARTS, class F>
  QK_INLINE void visit(F f) const {
    if constexpr (PARTS > 1) {
      const auto& s = mixed_.scales[0];
      if (rank_ == 8) return f(mixed_);
      if (!identity_) return f(Mixed<1>{{{s[0], s[1], s[2], s[3]}}});
    }
    f(Unmixed{});
  }

 private:
  int rank_;
  bool identity_ = true;
  Mixed<2> mixed_{};
};

}  // namespace qk::QK_SET
