// Winograd's form on patches of 6×6:  y = Aᵀ [(G g Gᵀ) ∘ (Bᵀ x B)] A,  and so
// dg = Gᵀ [(A dy Aᵀ) ∘ (Bᵀ x B)] G.  A patch gives 4×4 results of a 3×3 filter, or 2×2 of a 5×5.
// It evaluates at 0, ±P, ±Q and ∞. These P and Q have half the rounding error of the usual 1 and 2.
#pragma once

#include "geometry.h"
#include "mix.h"

namespace qk::QK_SET::winograd {

constexpr float P = 0.75f, Q = 1.5f, P2 = P * P, Q2 = Q * Q;
constexpr float power(float x, int n) { return n ? x * power(x, n - 1) : 1; }

struct Unscaled {
  static constexpr float AT_0 = 1, AT_P = 1, AT_Q = 1;
};
struct Lagrange {  // his denominators, inverted
  static constexpr float AT_0 = 1 / (P2 * Q2), AT_P = 1 / (2 * P2 * (P2 - Q2)),
                         AT_Q = 1 / (2 * Q2 * (Q2 - P2));
};

struct Source {  // Bᵀ
  static constexpr int FROM = 6, TO = 6;
  static QK_INLINE std::array<Vec, 6> apply(const Vec (&x)[6]) {
    const Vec even_p = x[4] - Q2 * x[2], odd_p = x[3] - Q2 * x[1];
    const Vec even_q = x[4] - P2 * x[2], odd_q = x[3] - P2 * x[1];
    return {x[4] - (P2 + Q2) * x[2] + P2 * Q2 * x[0],
            even_p + P * odd_p,
            even_p - P * odd_p,
            even_q + Q * odd_q,
            even_q - Q * odd_q,
            x[5] - (P2 + Q2) * x[3] + P2 * Q2 * x[1]};
  }
};

// A polynomial of N coefficients at the six points.
template <int N, class S>
struct Evaluate {
  static constexpr int FROM = N, TO = 6;

  // c[I] + square · c[I + 2] + …
  template <int I>
  static QK_INLINE Vec every_other(const Vec (&c)[N], float square) {
    if constexpr (I + 2 < N) return c[I] + square * every_other<I + 2>(c, square);
    return c[I];
  }
  static QK_INLINE std::array<Vec, 6> apply(const Vec (&c)[N]) {
    const Vec even_p = S::AT_P * every_other<0>(c, P2), odd_p = every_other<1>(c, P2);
    const Vec even_q = S::AT_Q * every_other<0>(c, Q2), odd_q = every_other<1>(c, Q2);
    return {S::AT_0 * c[0],
            even_p + S::AT_P * P * odd_p,
            even_p - S::AT_P * P * odd_p,
            even_q + S::AT_Q * Q * odd_q,
            even_q - S::AT_Q * Q * odd_q,
            c[N - 1]};
  }
};

// The transpose of that.
template <int N, class S>
struct Combine {
  static constexpr int FROM = 6, TO = N;
  static QK_INLINE std::array<Vec, N> apply(const Vec (&m)[6]) {
    const Vec even_p = S::AT_P * (m[1] + m[2]), odd_p = m[1] - m[2];
    const Vec even_q = S::AT_Q * (m[3] + m[4]), odd_q = m[3] - m[4];
    std::array<Vec, N> c;
    unroll<N>([&](auto i) QK_LAMBDA {
      constexpr float at_p = power(P, i) * (i % 2 ? S::AT_P : 1), at_q = power(Q, i) * (i % 2 ? S::AT_Q : 1);
      const Vec p = i % 2 ? odd_p : even_p, q = i % 2 ? odd_q : even_q;
      c[i] = i == 0 ? S::AT_0 * m[0] + p + q : i == N - 1 ? m[5] + at_p * p + at_q * q : at_p * p + at_q * q;
    });
    return c;
  }
};

template <int N>
struct Transforms {
  static constexpr int TAPS = N;
  using Filter = Evaluate<TAPS, Lagrange>;                      // G
  using FilterGradient = Combine<TAPS, Lagrange>;               // Gᵀ
  using Result = Combine<PATCH + 1 - TAPS, Unscaled>;           // Aᵀ
  using ResultGradient = Evaluate<PATCH + 1 - TAPS, Unscaled>;  // A
};

template <class F>
QK_INLINE void with_transforms(const Convolution& conv, F f) {
  conv.kernel[3] == 3 ? f(Transforms<3>{}) : f(Transforms<5>{});
}

// A square of vectors in memory.
struct Square {
  Vec* corner;
  Index row, column, sheet = 0;
  Square moved(Index by) const { return {corner + by, row, column, sheet}; }
};

// Applies T down the columns and then along the rows. Six rows of six would spill, so they go in halves.
// `in` collects each value that is read, and `out` spreads each that is written.
template <class T, class In = Unmixed, class Out = Unmixed>
QK_INLINE void transform(Square from, Square to, const In& in = {}, const Out& out = {}) {
  constexpr int ROWS = T::FROM * T::TO <= 24 || T::TO % 2 ? T::TO : T::TO / 2;
  unroll<T::TO / ROWS>([&](auto half) QK_LAMBDA {
    std::array<Vec, T::TO> columns[T::FROM];
    Vec line[T::FROM];
    const Vec* rows[T::FROM];
    unroll<T::FROM>([&](auto i) QK_LAMBDA { rows[i] = opaque(i ? rows[i - 1] + from.row : from.corner); });
    unroll<T::FROM>([&](auto j) QK_LAMBDA {
      unroll<T::FROM>([&](auto i) QK_LAMBDA { line[i] = in.collect(rows[i] + j * from.column, from.sheet); });
      columns[j] = T::apply(line);
    });
    unroll<ROWS>([&](auto i) QK_LAMBDA {
      unroll<T::FROM>([&](auto j) QK_LAMBDA { line[j] = columns[j][half * ROWS + i]; });
      const auto row = T::apply(line);
      unroll<T::TO>([&](auto j) QK_LAMBDA { out.spread(row[j], to.corner + j * to.column, to.sheet); });
      to.corner = opaque(to.corner + to.row);
    });
  });
}

}  // namespace qk::QK_SET::winograd
