// The matrix product behind every pass. Tables say where its rows and terms lie:
//
//   c[v][row.second] (+)= Σ over terms of  repeat(a[row.first + term.first]) · b[v][term.second]
//
// A convolution's rows are items and its terms are taps. A weight gradient swaps the two tables.
#pragma once

#include <algorithm>

#include "elements.h"
#include "geometry.h"
#include "prefetch.h"

namespace qk::QK_SET {

struct Factors {
  const float *a, *b;
  float* c;
  Index b_stride, c_stride;  // floats from one vector's plane to the next
};

// A block's sums, one row of b and one value of a all stay in registers.
constexpr int MOST_VECTORS = REGISTERS >= 32 ? 4 : REGISTERS >= 16 ? 3 : 2, MOST_ROWS = 8;
constexpr int most_rows(int vectors) { return std::min(MOST_ROWS, (REGISTERS - 1 - vectors) / vectors); }

// Summing in pieces keeps b in the first cache, and rounding errors from growing with the channels.
constexpr Index MOST_TERMS = 96;

template <int PARTS, bool PAIRS, int ROWS, int VECTORS>
void multiply_block(const Factors& f, const Pair* rows, const Pair* term, const Pair* end, bool add) {
  const float *a[ROWS], *b[VECTORS];
  Vec sums[ROWS][VECTORS];
  const auto each_sum = [&](auto action) QK_LAMBDA {
    unroll<ROWS>([&](auto r) QK_LAMBDA {
      float* const c = f.c + rows[r].second;
      unroll<VECTORS>([&](auto v)
                          QK_LAMBDA { action(sums[r][v], reinterpret_cast<Vec*>(c + v * f.c_stride)); });
    });
  };
  unroll<ROWS>([&](auto r) QK_LAMBDA { a[r] = f.a + rows[r].first; });
  unroll<VECTORS>([&](auto v) QK_LAMBDA { b[v] = f.b + v * f.b_stride; });
  each_sum([](Vec& sum, Vec* c) QK_LAMBDA { sum = Vec{}, __builtin_prefetch(c, 1); });

  for (; term != end; ++term) {
    const Index in_a = term->first, in_b = term->second;
    Vec right[VECTORS];
    unroll<VECTORS>([&](auto v) QK_LAMBDA { right[v] = *reinterpret_cast<const Vec*>(b[v] + in_b); });
    unroll<ROWS>([&](auto r) QK_LAMBDA {
      const Vec left = repeat<PARTS>(a[r] + in_a);
      unroll<VECTORS>([&](auto v) QK_LAMBDA {
        if constexpr (PAIRS) {
          sums[r][v] = add_pairs(sums[r][v], left, right[v]);
        } else {
          sums[r][v] += left * right[v];
        }
      });
    });
  }

  if (add) each_sum([](Vec& sum, Vec* c) QK_LAMBDA { sum += *c; });
  each_sum([](Vec& sum, Vec* c) QK_LAMBDA { *c = sum; });
}

template <int PARTS, bool PAIRS, int... I>
constexpr auto list_blocks(std::integer_sequence<int, I...>) {
  return std::array{&multiply_block<PARTS, PAIRS, std::min(I % MOST_ROWS + 1, most_rows(I / MOST_ROWS + 1)),
                                    I / MOST_ROWS + 1>...};
}

// Cuts a count into the fewest pieces of at most `most`, all nearly equal: a small last block would be slow.
class Pieces {
 public:
  Pieces(int count, int most) : count_(std::max(1, (count + most - 1) / most)) {
    size_ = count / count_, longer_ = count % count_;
  }
  int longest() const { return size_ + (longer_ > 0); }
  template <class F>
  QK_INLINE void each(F f) const {
    for (int i = 0, begin = 0; i < count_; ++i) {
      const int size = size_ + (i < longer_);
      f(begin, size);
      begin += size;
    }
  }

 private:
  int count_, size_, longer_;
};

// Products of one shape. Each value of `a` is PARTS floats, or as many pairs.
template <int PARTS, bool PAIRS = false>
class Multiplier {
 public:
  Multiplier(const Table& rows, const Table& terms, int vectors)
      : rows_(rows.data()),
        terms_(terms.data()),
        lengths_(terms.size(), MOST_TERMS),
        widths_(vectors, MOST_VECTORS),
        heights_(rows.size(), most_rows(widths_.longest())) {}

  QK_INLINE void operator()(const Factors& f, bool add, Prefetcher& ahead) const {
    lengths_.each([&](int term, int length) QK_LAMBDA {
      widths_.each([&](int v, int width) QK_LAMBDA {
        const Factors panel{f.a, f.b + v * f.b_stride, f.c + v * f.c_stride, f.b_stride, f.c_stride};
        heights_.each([&](int row, int height) QK_LAMBDA {
          ahead.advance(length * width * height / 2);
          blocks[(width - 1) * MOST_ROWS + height - 1](panel, rows_ + row, terms_ + term,
                                                       terms_ + term + length, add || term);
        });
      });
    });
  }

 private:
  static constexpr auto blocks =
      list_blocks<PARTS, PAIRS>(std::make_integer_sequence<int, MOST_VECTORS * MOST_ROWS>{});
  const Pair *const rows_, *const terms_;
  const Pieces lengths_, widths_, heights_;
};

}  // namespace qk::QK_SET
