// Moves boxes between a tensor and flat planes.
#pragma once

#include <algorithm>

#include "elements.h"
#include "flat.h"
#include "geometry.h"
#include "prefetch.h"

namespace qk::QK_SET {

class Rows {
 public:
  Rows(const Tensor& tensor, const Convolution& conv, const Axes& size)
      : t_(tensor), parts_(conv.parts()), step_(size[3] > 1 ? tensor.pixel[3] : 1) {}

  // The planes hold the channels from `first` on, counted through all groups. Padding is left as it is.
  void gather(const Window& window, Index first, const Flat& to) const {
    with_elements(t_, [&](auto* data) {
      if (along_channels()) return gather_channels(window, data, first, to);
      for_each_row(window, data, first, to, [&](auto* row, float* slots, Index count) QK_LAMBDA {
        for_each_vector(count, [&](Index i, int n) QK_LAMBDA {
          store(slots + i, step_ == 1 ? load(row + i, n) : load_spaced(row + i * step_, step_, n), n, false);
        });
      });
    });
  }

  void scatter(const Window& window, Index first, const Flat& from, bool stream) const {
    with_elements(t_, [&](auto* data) {
      if (along_channels()) return scatter_channels(window, data, first, from, stream);
      // A result is dense, so if its channels are not adjacent its pixels are.
      for_each_row(window, data, first, from, [&](auto* row, float* slots, Index count) QK_LAMBDA {
        for_each_vector(count,
                        [&](Index i, int n) QK_LAMBDA { store(row + i, load(slots + i, n), n, stream); });
      });
    });
  }

  // The hardware's own prefetcher does as well on rows of one channel.
  void prefetch(const Window& window, const Flat& planes, Prefetcher& ahead) const {
    if (along_channels() && step_ == parts_ * planes.channels)
      with_elements(t_, [&](auto* data) {
        window.for_each_row(
            [&](const Axes& at, Index count, Index) { ahead.add(data + dot(at, t_.pixel), count * step_); });
      });
  }

 private:
  bool along_channels() const { return t_.channel == 1 && step_ != 1; }

  template <class F>
  static QK_INLINE void for_each_vector(Index count, F f) {
    Index i = 0;
    for (; i + LANES <= count; i += LANES) f(i, LANES);
    if (i < count) f(i, int(count - i));
  }

  // Calls f(a row in the tensor, the same in its plane, its length).
  template <class T, class F>
  QK_INLINE void for_each_row(const Window& window, T* data, Index first, const Flat& planes, F f) const {
    for (Index part = 0; part < parts_; ++part)
      for (Index c = 0; c < planes.channels; ++c) {
        T* const image = data + part * t_.part + (first + c) * t_.channel;
        float* const plane = planes.at(part, c);
        window.for_each_row([&](const Axes& at, Index count, Index slot)
                                QK_LAMBDA { f(image + dot(at, t_.pixel), plane + slot, count); });
      }
  }

  // Calls f(the first of some adjacent channels, its slot, channels, pixels), with at most LANES of each.
  template <class T, class F>
  QK_INLINE void for_each_square(const Window& window, T* data, Index first, const Flat& planes, F f) const {
    const Index joined = t_.part == planes.channels ? parts_ : 1, adjacent = joined * planes.channels;
    window.for_each_row([&](const Axes& at, Index count, Index slot) QK_LAMBDA {
      for (Index part = 0; part < parts_; part += joined)
        for (Index c = 0; c < adjacent; c += LANES) {
          T* const row = data + dot(at, t_.pixel) + part * t_.part + first + c;
          float* const slots = planes.at(part, c) + slot;
          const int channels = std::min<Index>(LANES, adjacent - c);
          for_each_vector(count,
                          [&](Index i, int n) QK_LAMBDA { f(row + i * step_, slots + i, channels, n); });
        }
    });
  }

  // Pixels of just four channels are interleaved like one quaternion's parts, and need no full transpose.
  bool is_interleaved(int channels, int count) const { return channels == 4 && step_ == 4 && count == LANES; }

  template <class T>
  __attribute__((noinline)) void gather_channels(const Window& window, T* data, Index first, Flat to) const {
    for_each_square(window, data, first, to, [&](T* pixels, float* slots, int channels, int count) QK_LAMBDA {
      const auto put = [&](const auto& v) QK_LAMBDA {
        unroll<sizeof(v) / sizeof(Vec)>([&](auto c) QK_LAMBDA {
          if (c < channels) store(slots, v[c], count, false), slots = opaque(slots + to.slots);
        });
      };
      if (is_interleaved(channels, count)) {
        Vec v[4];
        unroll<4>([&](auto i) QK_LAMBDA { v[i] = load(pixels + i * LANES, LANES); });
        return separate(v), put(v);
      }
      Vec v[LANES];
      unroll<LANES>([&](auto i) QK_LAMBDA {
        v[i] = i < count ? load(pixels, channels) : Vec{}, pixels = opaque(pixels + step_);
      });
      transpose(v), put(v);
    });
  }

  template <class T>
  __attribute__((noinline)) void scatter_channels(const Window& window, T* data, Index first, Flat from,
                                                  bool stream) const {
    for_each_square(
        window, data, first, from, [&](T* pixels, float* slots, int channels, int count) QK_LAMBDA {
          const auto take = [&](auto& v) QK_LAMBDA {
            unroll<sizeof(v) / sizeof(Vec)>([&](auto c) QK_LAMBDA {
              v[c] = c < channels ? load(slots, count) : Vec{}, slots = opaque(slots + from.slots);
            });
          };
          if (is_interleaved(channels, count)) {
            Vec v[4];
            take(v), interleave(v);
            return unroll<4>([&](auto i) QK_LAMBDA { store(pixels + i * LANES, v[i], LANES, stream); });
          }
          Vec v[LANES];
          take(v), transpose(v);
          unroll<LANES>([&](auto i) QK_LAMBDA {
            if (i < count) store(pixels, v[i], channels, stream), pixels = opaque(pixels + step_);
          });
        });
  }

  const Tensor t_;
  const Index parts_, step_;  // from one pixel of a row to the next
};

}  // namespace qk::QK_SET
