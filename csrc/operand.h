// Moves boxes between a tensor of any strides and planes, mixing on the way.
#pragma once

#include <algorithm>

#include "elements.h"
#include "geometry.h"
#include "mix.h"
#include "planes.h"
#include "pointwise.h"
#include "prefetch.h"

namespace qk::QK_SET {

template <int PARTS>
class Operand {
 public:
  static constexpr int WIDTH = LANES / PARTS;  // channels in a vector

  Operand(const Tensor& tensor, const Axes& size, Index groups, Index channels, const Mixer& mixer = {})
      : t_(tensor), channels_(channels), mixer_(mixer), pointwise_(tensor, size, PARTS, groups, channels) {
    if (is_one_load())
      for (int lane = 0; lane < LANES; ++lane) {
        order_[lane] = lane < PARTS * channels ? lane % PARTS * channels + lane / PARTS : lane;
        inverse_[order_[lane]] = lane;
      }
  }

  const Axes& strides() const { return t_.pixel; }
  const Mixer& mixer() const { return mixer_; }
  const Pointwise& pointwise() const { return pointwise_; }
  Index vectors() const { return ceil_div(channels_, WIDTH); }

  // How many vectors come out of the same loads.
  Index batch(const Window& window) const { return along_channels(window) ? PARTS : 1; }

  // Fills planes with a window of some vectors of one group, and adds the unmixed values to `sums`.
  void gather(const Window& window, Index group, Range vectors, Planes to, Vec* sums = nullptr) const {
    mixer_.visit<PARTS>([&](const auto& mix) {
      for (Index v = 0; v < vectors.size(); ++v)
        for (int s = 0; s < mix.SHEETS; ++s)
          for (const auto slot : window.outside) to.at(v, s)[slot] = Vec{};
      for_each_batch(window, group, vectors, [&](Index v, auto* data, int channels) {
        Vec unused[PARTS]{}, *sum = sums ? sums + v : unused;
        if (t_.packed) return gather_packed(window, number(group, vectors.begin + v), to.from(v), mix, sum);
        if (along_channels(window)) return gather_channels(window, data, channels, to.from(v), mix, sum);
        gather_pixels(window, data, channels, to.from(v), mix, sum);
      });
    });
  }

  // The reverse, adding `bias` after the mix.
  void scatter(const Window& window, Index group, Range vectors, Planes from, const Vec* bias = nullptr,
               bool stream = false) const {
    scatter(window, group, vectors, from, mixer_, bias, stream);
  }

  void scatter(const Window& window, Index group, Range vectors, Planes from, const Mixer& mixer,
               const Vec* bias, bool stream) const {
    mixer.visit<PARTS>([&](const auto& mix) {
      for_each_batch(window, group, vectors, [&](Index v, auto* data, int channels) {
        Vec added[PARTS]{};
        if (bias) std::copy_n(bias + v, ceil_div(channels, WIDTH), added);
        if (t_.packed)
          return scatter_packed(window, number(group, vectors.begin + v), from.from(v), mix, added[0],
                                stream);
        if (along_channels(window))
          return scatter_channels(window, data, channels, from.from(v), mix, added, stream);
        scatter_pixels(window, data, channels, from.from(v), mix, added[0], stream);
      });
    });
  }

  void prefetch(const Window& window, Index group, Range vectors, Prefetcher& ahead) const {
    if (t_.packed) {
      for (Index v = vectors.begin; v < vectors.end; ++v)
        pointwise_.prefetch(window, number(group, v), ahead);
      return;
    }
    with_elements(t_, [&](const auto* data) {
      if (along_channels(window)) {
        if (group == 0 && vectors.begin == 0 && window.step <= PARTS * t_.part)
          for (const Window::Run run : window.runs) ahead.add(data + run.offset, run.count * window.step);
      } else if (window.step <= 2) {
        for (Index c = vectors.begin * WIDTH; c < std::min(channels_, vectors.end * WIDTH); ++c)
          for (Index part = 0; part < PARTS; ++part)
            for (const Window::Run run : window.runs)
              ahead.add(data + part * t_.part + group * t_.group + c * t_.channel + run.offset,
                        run.count * window.step);
      }
    });
  }

  Index number(Index group, Index v) const { return group * vectors() + v; }

 private:
  bool along_channels(const Window& window) const { return t_.channel == 1 && window.step != 1; }
  // Along channels, all parts of a narrow pixel lie in one vector's reach.
  bool is_one_load() const { return t_.part == channels_ && channels_ <= WIDTH; }

  template <class F>
  void for_each_batch(const Window& window, Index group, Range vectors, F f) const {
    const Index end = std::min(channels_, vectors.end * WIDTH), count = batch(window);
    with_elements(t_, [&](auto* data) {
      for (Index v = vectors.begin; v < vectors.end; v += count)
        f(v - vectors.begin, t_.packed ? nullptr : data + group * t_.group + v * WIDTH * t_.channel,
          std::min(count * WIDTH, end - v * WIDTH));
    });
  }

  // Calls f(offset, slots, count) for up to MOST pixels of a run at a time.
  template <int MOST, class F>
  static QK_INLINE void for_each_piece(const Window& window, F f) {
    const std::int32_t* slots = window.inside.data();
    const Index step = window.step;
    for (const Window::Run run : window.runs) {
      for (Index i = 0; i < run.count; i += MOST)
        f(run.offset + i * step, slots + i, int(std::min<Index>(MOST, run.count - i)));
      slots += run.count;
    }
  }

  // Calls f(lane, row) for the row of pixels behind each lane of a vector.
  template <class T, class F>
  QK_INLINE static void for_each_row(T* first, Index part, Index channel, F f) {
    unroll<WIDTH>([&](auto c) QK_LAMBDA {
      T* row = first;
      unroll<PARTS>([&](auto p) QK_LAMBDA { f(c * PARTS + p, row), row = opaque(row + part); });
      first = opaque(first + channel);
    });
  }

  // Loads run along pixels: one row for each lane, then a transpose.
  template <class T, class M>
  __attribute__((noinline)) void gather_pixels(const Window& window, T* data, int channels, Planes to,
                                               const M mix, Vec* sums) const {
    const Index part = t_.part, channel = t_.channel, step = window.step;
    Vec sum{};
    const auto piece = [&](Index offset, const std::int32_t* slots, int count, bool spaced) QK_LAMBDA {
      Vec v[LANES];
      for_each_row(data + offset, part, channel, [&](int lane, const T* row) QK_LAMBDA {
        v[lane] = lane / PARTS >= channels ? Vec{}
                  : spaced                 ? load_spaced(row, step, count)
                                           : load(row, count);
      });
      transpose(v);
      unroll<LANES>([&](auto i) QK_LAMBDA {
        if (i < count) sum += v[i], mix.spread(v[i], to.data + slots[i], to.sheet);
      });
    };
    // The usual case gets a copy with no masks or branches.
    for_each_piece<LANES>(window, [&](Index offset, const std::int32_t* slots, int count) QK_LAMBDA {
      if (step != 1) return piece(offset, slots, count, true);
      count == LANES ? piece(offset, slots, LANES, false) : piece(offset, slots, count, false);
    });
    *sums += sum;
  }

  template <class T, class M>
  __attribute__((noinline)) void scatter_pixels(const Window& window, T* data, int channels, Planes from,
                                                const M mix, Vec bias, bool stream) const {
    const Index part = t_.part, channel = t_.channel;
    const auto piece = [&](Index offset, const std::int32_t* slots, int count) QK_LAMBDA {
      Vec v[LANES];
      unroll<LANES>([&](auto i) QK_LAMBDA {
        v[i] = i < count ? mix.collect(from.data + slots[i], from.sheet) + bias : Vec{};
      });
      transpose(v);
      // A result is dense, so if its channels are not adjacent its pixels are.
      for_each_row(data + offset, part, channel, [&](int lane, T* row) QK_LAMBDA {
        if (lane / PARTS < channels) store(row, v[lane], count, stream);
      });
    };
    for_each_piece<LANES>(window, [&](Index offset, const std::int32_t* slots, int count) QK_LAMBDA {
      count == LANES ? piece(offset, slots, LANES) : piece(offset, slots, count);
    });
  }

  // Loads run along channels: one for each part, then an interleave.
  template <class T, class M>
  __attribute__((noinline)) void gather_channels(const Window& window, T* data, int channels, Planes to,
                                                 const M mix, Vec* sums) const {
    const Index part = t_.part;
    Vec sum[PARTS]{};
    if (is_one_load()) {
      const Bits order = order_;
      for_each_piece<1>(window, [&](Index offset, const std::int32_t* slot, int) QK_LAMBDA {
        const Vec v = permute(load(data + offset, PARTS * channels), order);
        sum[0] += v, mix.spread(v, to.data + *slot, to.sheet);
      });
      *sums += sum[0];
      return;
    }
    for_each_piece<1>(window, [&](Index offset, const std::int32_t* slot, int) QK_LAMBDA {
      Vec v[PARTS];
      unroll<PARTS>([&](auto i) QK_LAMBDA { v[i] = load(data + offset + i * part, channels); });
      interleave(v);
      unroll<PARTS>([&](auto i) QK_LAMBDA {
        if (i * WIDTH < channels) sum[i] += v[i], mix.spread(v[i], to.at(i) + *slot, to.sheet);
      });
    });
    unroll<PARTS>([&](auto i) QK_LAMBDA {
      if (i * WIDTH < channels) sums[i] += sum[i];
    });
  }

  template <class T, class M>
  __attribute__((noinline)) void scatter_channels(const Window& window, T* data, int channels, Planes from,
                                                  const M mix, const Vec* bias, bool stream) const {
    const Index part = t_.part;
    if (is_one_load()) {
      const Bits inverse = inverse_;
      return for_each_piece<1>(window, [&](Index offset, const std::int32_t* slot, int) QK_LAMBDA {
        const Vec v = mix.collect(from.data + *slot, from.sheet) + *bias;
        store(data + offset, permute(v, inverse), PARTS * channels, stream);
      });
    }
    for_each_piece<1>(window, [&](Index offset, const std::int32_t* slot, int) QK_LAMBDA {
      Vec v[PARTS];
      unroll<PARTS>([&](auto i) QK_LAMBDA {
        v[i] = i * WIDTH < channels ? mix.collect(from.at(i) + *slot, from.sheet) + bias[i] : Vec{};
      });
      separate(v);
      unroll<PARTS>([&](auto i) QK_LAMBDA { store(data + offset + i * part, v[i], channels, stream); });
    });
  }

  template <class M>
  __attribute__((noinline)) void gather_packed(const Window& window, Index v, Planes to, const M mix,
                                               Vec* sums) const {
    Vec total{};
    window.for_each_row([&](const Axes& at, Index count, Index slot) QK_LAMBDA {
      Vec sum{};
      pointwise_.read(v, at, count, [&](Index i, Vec value) QK_LAMBDA {
        sum += value, mix.spread(value, to.data + slot + i, to.sheet);
      });
      total += sum;
    });
    *sums += total;
  }

  template <class M>
  __attribute__((noinline)) void scatter_packed(const Window& window, Index v, Planes from, const M mix,
                                                Vec bias, bool stream) const {
    window.for_each_row([&](const Axes& at, Index count, Index slot) QK_LAMBDA {
      float* const row = static_cast<float*>(t_.data) + v * t_.channel + dot(at, t_.pixel);
      for (Index i = 0; i < count; ++i)
        store(row + i * LANES, mix.collect(from.data + slot + i, from.sheet) + bias, LANES, stream);
    });
  }

  const Tensor t_;
  const Index channels_;
  const Mixer mixer_;
  const Pointwise pointwise_;
  Bits order_{}, inverse_{};  // between one load and a plane's vector
};

}  // namespace qk::QK_SET
