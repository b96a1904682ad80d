// Winograd's F(4×4, 3×3):  y = Aᵀ [(G g Gᵀ) ∘ (Bᵀ x B)] A,  and so  dg = Gᵀ [(A dy Aᵀ) ∘ (Bᵀ x B)] G.
// It evaluates at 0, ±P, ±Q and ∞. These P and Q have half the rounding error of the usual 1 and 2.
#pragma once

#include "mix.h"

namespace qk::QK_SET::winograd {

constexpr float P = 0.75f, Q = 1.5f, P2 = P * P, Q2 = Q * Q;
// Lagrange's denominators, inverted.
constexpr float AT_0 = 1 / (P2 * Q2), AT_P = 1 / (2 * P2 * (P2 - Q2)), AT_Q = 1 / (2 * Q2 * (Q2 - P2));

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

struct Filter {  // G
  static constexpr int FROM = 3, TO = 6;
  static QK_INLINE std::array<Vec, 6> apply(const Vec (&g)[3]) {
    const Vec even_p = AT_P * (g[0] + P2 * g[2]), even_q = AT_Q * (g[0] + Q2 * g[2]);
    return {AT_0 * g[0],
            even_p + AT_P * P * g[1],
            even_p - AT_P * P * g[1],
            even_q + AT_Q * Q * g[1],
            even_q - AT_Q * Q * g[1],
            g[2]};
  }
};

struct Result {  // Aᵀ
  static constexpr int FROM = 6, TO = 4;
  static QK_INLINE std::array<Vec, 4> apply(const Vec (&m)[6]) {
    const Vec even_p = m[1] + m[2], odd_p = m[1] - m[2], even_q = m[3] + m[4], odd_q = m[3] - m[4];
    return {m[0] + even_p + even_q, P * odd_p + Q * odd_q, P2 * even_p + Q2 * even_q,
            m[5] + P2 * P * odd_p + Q2 * Q * odd_q};
  }
};

struct ResultGradient {  // A
  static constexpr int FROM = 4, TO = 6;
  static QK_INLINE std::array<Vec, 6> apply(const Vec (&y)[4]) {
    const Vec even_p = y[0] + P2 * y[2], odd_p = y[1] + P2 * y[3];
    const Vec even_q = y[0] + Q2 * y[2], odd_q = y[1] + Q2 * y[3];
    return {y[0], even_p + P * odd_p, even_p - P * odd_p, even_q + Q * odd_q, even_q - Q * odd_q, y[3]};
  }
};

struct FilterGradient {  // Gᵀ
  static constexpr int FROM = 6, TO = 3;
  static QK_INLINE std::array<Vec, 3> apply(const Vec (&m)[6]) {
    const Vec even_p = AT_P * (m[1] + m[2]), even_q = AT_Q * (m[3] + m[4]);
    return {AT_0 * m[0] + even_p + even_q, AT_P * P * (m[1] - m[2]) + AT_Q * Q * (m[3] - m[4]),
            m[5] + P2 * even_p + Q2 * even_q};
  }
};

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
  constexpr int ROWS = T::FROM * T::TO <= 24 ? T::TO : T::TO / 2;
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
