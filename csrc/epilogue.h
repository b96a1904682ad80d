// Takes a box of results through its tail while it is still in the cache.
#pragma once

#include <tuple>

#include "operand.h"

namespace qk::QK_SET {

// Sums for each box and vector. They are added in order, so the totals do not depend on the threads.
class Statistics {
 public:
  Statistics(const Pointwise& of, Index boxes) : of_(of), sums_(wanted() ? boxes * of.vectors() : 0) {}
  bool wanted() const { return of_.tail().statistics; }
  Sums& at(Index box, Index v) { return sums_[box * of_.vectors() + v]; }

  // Writes the pair f(first total, second total) of each channel.
  template <class F>
  void write(F f) {
    if (!wanted()) return;
    for (std::size_t i = of_.vectors(); i < sums_.size(); ++i) {
      Sums& total = sums_[i % of_.vectors()];
      total.first.add(sums_[i].first), total.second.add(sums_[i].second);
    }
    float* const to = of_.tail().statistics;
    of_.for_each_channel([&](Index v, Index lane, Index i) {
      std::tie(to[i], to[of_.all_channels() + i]) = f(sums_[v].first[lane], sums_[v].second[lane]);
    });
  }

 private:
  const Pointwise& of_;
  std::vector<Sums> sums_;
};

// One thread's. Boxes hold whole windows of the pooling, so each output has one writer.
template <int PARTS>
class Epilogue {
 public:
  Epilogue(const Operand<PARTS>& output, const Tiling& tiling, Statistics& statistics, Scratch& scratch)
      : output_(output),
        tail_(output.pointwise()),
        statistics_(statistics),
        stream_(tiling.stream),
        pitch_(dense_pitch(windows_in(tiling.box))),
        windows_(filter_planes(scratch, PARTS, 1, 1, volume(windows_in(tiling.box)))) {}

  // `results` must outlive the work on this box.
  void move_to(Index box, const Window& results) {
    box_ = box, results_ = &results;
    if (tail_.has_output())
      pooled_.place(tail_.pooled_size(), output_.strides(), tail_.pooled(results.origin),
                    windows_in(results.extent), pitch_);
  }

  Index batch() const { return tail_.has_output() ? output_.batch(pooled_) : 1; }

  // From a convolution's planes, which it overwrites.
  void store(Index group, Range vectors, Planes from, const Mixer& mixer, const Vec* bias) {
    to_output(group, vectors, [&](Index n, Index v, Vec* windows) {
      mixer.visit<PARTS>([&](const auto& mix) { activate(from.from(n), mix, bias[n]); });
      keep(v, from.at(n));
      if (windows) pool(v, windows, [&](const Axes&, Index slot) { return from.at(n) + slot; });
    });
  }

  // From the activations that `store` kept.
  void finish(Index group, Range vectors) {
    to_output(group, vectors, [&](Index, Index v, Vec* windows) {
      pool(v, windows, [&](const Axes& at, Index) { return tail_.values(v, at); });
    });
  }

  // From another tensor of the output's size.
  void copy(const Tensor& tensor, Index group, Range vectors) {
    const Operand<PARTS> from(tensor, tail_.pooled_size(), tail_.groups(), tail_.channels());
    other_.place(tail_.pooled_size(), from.strides(), pooled_.origin, pooled_.extent, pitch_);
    from.gather(other_, group, vectors, windows_);
    output_.scatter(pooled_, group, vectors, windows_, nullptr, streams_output());
  }

  void sum_gradient(Index group, Range vectors) {
    for (Index v = output_.number(group, vectors.begin); v < output_.number(group, vectors.end); ++v) {
      Sums sums;
      results_->for_each_row([&](const Axes& at, Index count, Index)
                                 QK_LAMBDA { tail_.add_gradient_sums(v, at, count, sums); });
      statistics_.at(box_, v) = sums;
    }
  }

 private:
  Axes windows_in(const Axes& extent) const {
    return each_axis([&](int i) { return ceil_div(extent[i], tail_.tail().pool[i]); });
  }
  bool streams_output() const { return stream_ && volume(tail_.tail().pool) == 1; }

  // Calls f(vector in the range, vector's number, its zeroed windows or null), and writes the windows out.
  template <class F>
  void to_output(Index group, Range vectors, F f) {
    in_batches(vectors, batch(), [&](Index first, Range batch) {
      for (Index n = 0; n < batch.size(); ++n) {
        Vec* const windows = tail_.has_output() ? windows_.at(n) : nullptr;
        if (windows) std::fill_n(windows, pooled_.extent[0] * pitch_[0], Vec{});
        f(first + n, output_.number(group, batch.begin + n), windows);
      }
      if (tail_.has_output())
        output_.scatter(pooled_, group, batch, windows_, Mixer(), nullptr, streams_output());
    });
  }

  template <class M>
  __attribute__((noinline)) void activate(Planes plane, const M mix, Vec bias) const {
    results_->for_each_row([&](const Axes&, Index count, Index slot) QK_LAMBDA {
      Vec* const row = plane.data + slot;
      tail_.activate(row, count, [&](Index i) QK_LAMBDA { return mix.collect(row + i, plane.sheet) + bias; });
    });
  }

  __attribute__((noinline)) void keep(Index v, const Vec* plane) {
    Sums sums;
    const bool summed = statistics_.wanted();
    results_->for_each_row([&](const Axes& at, Index count, Index slot) QK_LAMBDA {
      tail_.keep(v, at, count, plane + slot, stream_);
      if (summed) Pointwise::add_moments(plane + slot, count, sums);
    });
    if (summed) statistics_.at(box_, v) = sums;
  }

  template <class F>
  __attribute__((noinline)) void pool(Index v, Vec* windows, F row) const {
    const Index corner = dot(pooled_.origin, pitch_);
    results_->for_each_row([&](const Axes& at, Index count, Index slot) QK_LAMBDA {
      tail_.finish(v, at, count, row(at, slot), windows + (dot(tail_.pooled(at), pitch_) - corner));
    });
  }

  const Operand<PARTS>& output_;
  const Pointwise& tail_;
  Statistics& statistics_;
  const bool stream_;
  const Axes pitch_;
  const Planes windows_;
  Index box_ = 0;
  const Window* results_ = nullptr;
  Window pooled_, other_;
};

}  // namespace qk::QK_SET
