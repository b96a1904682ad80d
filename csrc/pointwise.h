// The arithmetic of a tail, on one row of one vector's pixels. qkernels/backends/blocks.py has the formulas.
#pragma once

#include "geometry.h"
#include "planes.h"
#include "prefetch.h"

namespace qk::QK_SET {

// Two sums for each lane. In float64, even a sum of squares leaves the variance its digits.
struct Sums {
  Wide first, second;
};

// In every method, `v` counts vectors through all groups, and `at` is the row's first pixel before pooling.
class Pointwise {
 public:
  Pointwise(const Tensor& tensor, const Axes& size, Index parts, Index groups, Index channels)
      : t_(tensor),
        size_(size),
        pitch_(dense_pitch(size)),
        parts_(parts),
        groups_(groups),
        channels_(channels),
        vectors_(groups * ceil_div(parts * channels, LANES)) {
    if (!tensor.tail && !tensor.packed) return;
    if (tensor.tail) tail_ = *tensor.tail;
    shifts_ = each_axis([&](int i) { return Index(__builtin_ctzll(tail_.pool[i])); });
    constants_.assign(vectors_, {{Vec{}, splat(1), Vec{}, Vec{}}, Unsigned{}});
    for_each_channel([&](Index v, Index lane, Index i) {
      for (Index row = 0; row < tail_.table_rows; ++row)
        constants_[v].table[row][lane] = tail_.table[row * all_channels() + i];
      if (tail_.keys) constants_[v].key[lane] = tail_.keys[i];
    });
  }

  bool exists() const { return t_.tail; }
  bool has_output() const { return t_.data; }
  const Tail& tail() const { return tail_; }
  Index groups() const { return groups_; }
  Index channels() const { return channels_; }
  Index all_channels() const { return parts_ * groups_ * channels_; }
  Index vectors() const { return vectors_; }
  Axes pooled(const Axes& at) const {
    return each_axis([&](int i) { return at[i] >> shifts_[i]; });
  }
  Axes pooled_size() const { return pooled(size_); }
  template <class F>
  void for_each_channel(F f) const {
    QK_SET::for_each_channel(parts_, groups_, channels_, f);
  }

  Vec* values(Index v, const Axes& at) const { return reinterpret_cast<Vec*>(tail_.values) + place(v, at); }

  // Replaces a row of sums with its activations.
  template <class F>
  QK_INLINE void activate(Vec* row, Index count, F sum) const {
    const Leak leak(tail_.slope);
    for (Index i = 0; i < count; ++i) {
      const Vec z = sum(i);
      row[i] = z <= 0 ? leak(z) : z;  // a NaN stays
    }
  }

  QK_INLINE void keep(Index v, const Axes& at, Index count, const Vec* row, bool stream) const {
    if (tail_.values) {
      Vec* const to = values(v, at);
      for (Index i = 0; i < count; ++i) store(reinterpret_cast<float*>(to + i), row[i], LANES, stream);
    } else if (tail_.signs) {
      std::uint16_t* const to = tail_.signs + place(v, at);
      for (Index i = 0; i < count; ++i) to[i] = ~to_flags(row[i] <= 0);
    }
  }

  static QK_INLINE void add_moments(const Vec* row, Index count, Sums& sums) {
    for (Index i = 0; i < count; ++i) {
      const Wide a(row[i]);
      sums.first.add(a), sums.second.add(a, a);
    }
  }

  // Applies the affine and dropout, and adds each pixel to its window. `windows` begins with the first one's.
  QK_INLINE void finish(Index v, const Axes& at, Index count, const Vec* row, Vec* windows) const {
    const auto [centre, scale, shift, unused] = constants_[v].table;
    const Dropout dropout = dropout_at(v, at);
    const Index halvings = shifts_[3];
    for (Index i = 0; i < count; ++i)
      windows[i >> halvings] += ((row[i] - centre) * scale + shift) * dropout(i);
  }

  // Calls put(i, value) for a row of a packed tensor, seen through its tail.
  template <class F>
  QK_INLINE void read(Index v, const Axes& at, Index count, F put) const {
    const Vec centre = constants_[v].table[0], scale = constants_[v].table[1];
    const Vec shift = constants_[v].table[2], bend = constants_[v].table[3];
    const Leak leak(tail_.slope);
    if (tail_.values) {
      const Vec* const a = values(v, at);
      for_each_gradient(v, at, count, [&](Index i, Vec g) QK_LAMBDA {
        const Vec da = g * scale + ((a[i] - centre) * bend + shift);
        put(i, a[i] <= 0 ? leak(da) : da);
      });
    } else if (tail_.signs) {
      const std::uint16_t* const signs = tail_.signs + place(v, at);
      for_each_gradient(v, at, count,
                        [&](Index i, Vec g) QK_LAMBDA { put(i, from_flags(signs[i]) ? g : leak(g)); });
    } else {
      const Vec* const from = row(v, at);
      const Index step = t_.pixel[3] / LANES;
      for (Index i = 0; i < count; ++i) put(i, (from[i * step] - centre) * scale + shift);
    }
  }

  QK_INLINE void add_gradient_sums(Index v, const Axes& at, Index count, Sums& sums) const {
    const Vec centre = constants_[v].table[0], *const a = values(v, at);
    for_each_gradient(v, at, count, [&](Index i, Vec g) QK_LAMBDA {
      const Wide wide(g);
      sums.first.add(wide), sums.second.add(wide, Wide(a[i] - centre));
    });
  }

  void prefetch(const Window& window, Index v, Prefetcher& ahead) const {
    window.for_each_row([&](const Axes& at, Index count, Index) {
      if (tail_.values) ahead.add(reinterpret_cast<float*>(values(v, at)), count * LANES);
      if (!(at[1] & (tail_.pool[1] - 1)) && !(at[2] & (tail_.pool[2] - 1)) && is_pooled(at))
        ahead.add(reinterpret_cast<const float*>(row(v, pooled(at))), (count >> shifts_[3]) * t_.pixel[3]);
    });
  }

 private:
  struct Constants {
    std::array<Vec, 4> table;
    Unsigned key;
  };

  // The activation below zero. A ReLU gives zero even for an infinity.
  struct Leak {
    explicit Leak(float slope) : slope(splat(slope)), mask(this->slope != 0) {}
    QK_INLINE Vec operator()(Vec v) const { return Vec(Bits(v * slope) & mask); }
    Vec slope;
    Bits mask;
  };

  // The factor of each pixel of a row.
  struct Dropout {
    QK_INLINE Vec operator()(Index i) const {
      if (!threshold) return gain;
      Unsigned bits = key ^ std::uint32_t(first + i) * 0x9E3779B9u;
      bits = (bits ^ bits >> 16) * 0x7FEB352Du;
      bits = (bits ^ bits >> 15) * 0x846CA68Bu;
      return Bits(bits >> 8) >= threshold ? gain : Vec{};
    }
    Unsigned key;
    Vec gain;
    Index first;
    std::int32_t threshold;
  };

  QK_INLINE Dropout dropout_at(Index v, const Axes& at) const {
    return {constants_[v].key, splat(tail_.gain), dot(at, pitch_), std::int32_t(tail_.threshold)};
  }
  QK_INLINE Index place(Index v, const Axes& at) const {
    return (at[0] * (vectors_ - 1) + v) * pitch_[0] + dot(at, pitch_);
  }
  QK_INLINE const Vec* row(Index v, const Axes& at) const {
    return reinterpret_cast<const Vec*>(static_cast<float*>(t_.data) + v * t_.channel + dot(at, t_.pixel));
  }
  // An odd size leaves a last slice or row in no window.
  QK_INLINE bool is_pooled(const Axes& at) const {
    return at[1] >> shifts_[1] < size_[1] >> shifts_[1] && at[2] >> shifts_[2] < size_[2] >> shifts_[2];
  }

  // Calls f(i, g): the tensor's gradient, back through the pooling and dropout.
  template <class F>
  QK_INLINE void for_each_gradient(Index v, const Axes& at, Index count, F f) const {
    const Index halvings = shifts_[3], start = at[3];
    const Index end =
        is_pooled(at) ? std::clamp<Index>((size_[3] >> halvings << halvings) - start, 0, count) : 0;
    const Vec* const dy = end ? row(v, pooled({at[0], at[1], at[2], 0})) : nullptr;
    const Dropout dropout = dropout_at(v, at);
    for (Index i = 0; i < end; ++i) f(i, dy[(start + i) >> halvings] * dropout(i));
    for (Index i = end; i < count; ++i) f(i, Vec{});
  }

  const Tensor t_;
  Tail tail_{1, 1, 0, {1, 1, 1, 1}, nullptr, 0, nullptr, nullptr, nullptr, nullptr};
  const Axes size_, pitch_;
  Axes shifts_{};
  const Index parts_, groups_, channels_, vectors_;
  std::vector<Constants> constants_;
};

}  // namespace qk::QK_SET
