// One thread's scratch, and the steps between a tensor and the matrix products. The direct form multiplies
// the gathered pixels as they are. Winograd's transforms them first, a few planes at a time.
#pragma once

#include "epilogue.h"
#include "multiply.h"
#include "operand.h"
#include "winograd.h"

namespace qk::QK_SET {

// What all threads of a pass share.
template <int PARTS>
struct Pass {
  Pass(const Convolution& c, const Tiling& t, Tensor source, Tensor weight, Tensor result)
      : conv(c),
        tiling(t),
        transformed(t.is(Form::winograd)),
        mix_points(transformed && c.sheets() > 1),
        source(source, c.source_size, c.groups, c.source_channels(),
               mix_points ? Mixer() : Mixer(c.source_mix)),
        weight(weight, c.filter(), c.groups, c.results, Mixer(c.weight_mix)),
        result(result, c.result_size, c.groups, c.results, mix_points ? Mixer() : Mixer(c.result_mix)),
        source_points(mix_points ? Mixer(c.source_mix) : Mixer()),
        result_points(mix_points ? Mixer(c.result_mix) : Mixer()),
        sheets(c.sheets()),
        points(transformed ? PATCH * PATCH : 1),
        filter_slots(volume(c.filter())),
        filter_items(transformed ? filter_slots / (c.kernel[2] * c.kernel[3]) : filter_slots),
        vectors(this->result.vectors()),
        chunk_vectors(ceil_div(vectors, t.chunks)),
        split_vectors(std::min(vectors, chunk_vectors * ceil_div(t.chunks, t.splits))),
        boxes(Box::count(c, t)) {
    filter.cover(c.filter(), weight.pixel);
  }

  Range chunk(Index i) const { return Range{0, vectors}.piece(i, tiling.chunks); }
  Range vectors_of(Range chunks) const { return {chunk(chunks.begin).begin, chunk(chunks.end - 1).end}; }
  Range split(Index i) const { return Range{0, tiling.chunks}.piece(i, tiling.splits); }

  template <class F>
  void for_each_channel(F f) const {
    QK_SET::for_each_channel(PARTS, conv.groups, conv.results, f);
  }

  const Convolution& conv;
  const Tiling& tiling;
  const bool transformed;  // by Winograd's form
  // A mix commutes with the transforms. One that doubles the data goes on the side of the products.
  const bool mix_points;
  const Operand<PARTS> source, weight, result;
  const Mixer source_points, result_points;
  const Index sheets, points, filter_slots, filter_items, vectors, chunk_vectors, split_vectors, boxes;
  Window filter;
};

// Makes row i of rows 2i and 2i + 1, in place, where `values` come in rows of `length`.
inline void pair_rows(Vec* values, Index count, Index length, Index pitch) {
  for (Index row = 0; 2 * row * length < count; ++row) {
    const Vec *const first = values + 2 * row * pitch, *const second = first + pitch;
    const Index left = count - 2 * row * length;
    for (Index i = 0; i < std::min(length, left); ++i)
      values[row * pitch + i] = paired(first[i], length + i < left ? second[i] : Vec{});
  }
}

inline winograd::Square points_of(const Planes& planes, Index v, Index sheet = 0, Index item = 0) {
  return {planes.at(v, sheet) + item, PATCH * planes.point, planes.point, planes.sheet};
}

// Mixes and transforms weights.
template <int PARTS>
class FilterPacker {
 public:
  FilterPacker(const Pass<PARTS>& pass, Scratch& scratch) : p_(pass) {
    if (p_.transformed)
      taps_ = filter_planes(scratch, p_.weight.batch(p_.filter), p_.sheets, 1, p_.filter_slots);
  }

  void pack(Index group, Range vectors, Planes to) const {
    if (!p_.transformed) {
      p_.weight.gather(p_.filter, group, vectors, to);
      const Index row = LANES / PARTS * volume(p_.conv.kernel);  // the taps of one vector of sources
      if (p_.tiling.is(Form::paired))
        for (Index v = 0; v < vectors.size(); ++v) pair_rows(to.at(v), p_.filter_slots, row, row);
      return;
    }
    const Index side = p_.conv.kernel[3], area = side * side;
    const Index turn = p_.conv.step[3] < 0 ? -1 : 1;  // half a circle, for an input gradient
    in_batches(vectors, p_.weight.batch(p_.filter), [&](Index first, Range batch) {
      p_.weight.gather(p_.filter, group, batch, taps_);
      winograd::with_transforms(p_.conv, [&](auto t) {
        for (Index v = 0; v < batch.size(); ++v)
          for (Index s = 0; s < p_.sheets; ++s)
            for (Index item = 0; item < p_.filter_items; ++item)
              winograd::transform<typename decltype(t)::Filter>(
                  {taps_.at(v, s) + area * item + area / 2 * (1 - turn), side * turn, turn},
                  points_of(to, first + v, s, item));
      });
    });
  }

 private:
  const Pass<PARTS>& p_;
  Planes taps_{};
};

template <int PARTS>
class Workspace {
 public:
  Workspace(const Pass<PARTS>& pass, Scratch& scratch, bool gradient, Epilogue<PARTS>* epilogue = nullptr)
      : p_(pass),
        gradient_(gradient),
        epilogue_(epilogue),
        box_(pass.conv, pass.tiling, LANES, gradient),
        sources_(image_planes(scratch, p_.source.vectors(), p_.sheets, p_.points, box_.source_items)),
        results_(image_planes(scratch, p_.chunk_vectors, p_.sheets, p_.points, box_.result_items)) {
    if (p_.transformed)
      pixels_ = filter_planes(scratch, PARTS, 1, 1, std::max(box_.source_slots, box_.result_slots));
  }

  void move_to(Index box, Index group) {
    if (box != box_index_) {
      box_.move_to(box_index_ = box, p_.source.strides(), p_.result.strides());
      if (epilogue_) epilogue_->move_to(box, box_.result);
    }
    group_ = group;
    ahead_.clear();
  }

  // These name what to prefetch, in the order of its use.
  void expect_results(Range vectors) {
    if (!epilogue_) p_.result.prefetch(box_.result, group_, vectors, ahead_);
  }

  void expect_sources(Index box, Index group) {
    box_.locate(box, p_.source.strides(), next_);
    p_.source.prefetch(next_, group, {0, p_.source.vectors()}, ahead_);
  }

  void load_sources() {
    const Range all{0, p_.source.vectors()};
    if (!p_.transformed) {
      p_.source.gather(box_.source, group_, all, sources_);
      if (p_.tiling.is(Form::paired)) pair_sources();
      return;
    }

    zeros_.clear();
    if (!gradient_) zeros_ = box_.source.inside;
    in_batches(all, p_.source.batch(box_.source), [&](Index first, Range batch) {
      p_.source.gather(box_.source, group_, batch, pixels_);
      for_each_plane(batch, [&](Index v, Vec* pixels) {
        const auto not_zero = [&](std::int32_t slot) { return !is_zero(pixels[slot]); };
        zeros_.erase(std::remove_if(zeros_.begin(), zeros_.end(), not_zero), zeros_.end());
        to_points<winograd::Source>(square(pixels, box_.source_pitch), box_.source_tiles,
                                    points_of(sources_, first + v), p_.source_points);
      });
    });
    if (!gradient_) silent_ = &box_.silent_results(zeros_);
  }

  // results = sources ⋆ filters
  void convolve(Range vectors, const Planes& filters) {
    for (const Product& p : box_.products)
      multiply_planes(vectors, p.points, filters, results_, p.items, p.taps, false);
  }

  // filters (+)= sources ⋆ results
  void correlate(Range vectors, const Planes& filters, bool add) {
    for (const Product& p : box_.products)
      multiply_planes(vectors, p.points, results_, filters, p.taps, p.items, add);
  }

  void store_results(Range vectors, const Vec* bias) {
    const auto store = [&](Range some, Planes from, const Vec* added) {
      if (epilogue_) return epilogue_->store(group_, some, from, p_.result.mixer(), added);
      p_.result.scatter(box_.result, group_, some, from, added, p_.tiling.stream);
    };
    if (!p_.transformed) return store(vectors, results_, bias);
    in_batches(vectors, epilogue_ ? epilogue_->batch() : p_.result.batch(box_.result),
               [&](Index first, Range batch) {
                 for_each_plane(batch, [&](Index v, Vec* pixels) {
                   winograd::with_transforms(p_.conv, [&](auto t) {
                     from_points<typename decltype(t)::Result>(points_of(results_, first + v),
                                                               square(pixels, box_.result_pitch));
                   });
                   // Rounding leaks from a tile's other pixels into a zero background. A product keeps a
                   // weight's NaN.
                   for (const auto slot : *silent_) pixels[slot] *= 0;
                 });
                 store(batch, pixels_, bias + first);
               });
  }

  // Reads the gradient of the results, and adds up each channel in `sums`.
  void load_results(Range vectors, Vec* sums) {
    if (!p_.transformed) {
      p_.result.gather(box_.result, group_, vectors, results_, sums);
      if (p_.tiling.is(Form::paired))
        pair_pixels(results_, vectors.size(), box_.result_slots, box_.result_pitch[box_.pair_axis]);
      return;
    }
    in_batches(vectors, p_.result.batch(box_.result), [&](Index first, Range batch) {
      p_.result.gather(box_.result, group_, batch, pixels_, sums + first);
      for_each_plane(batch, [&](Index v, Vec* pixels) {
        winograd::with_transforms(p_.conv, [&](auto t) {
          to_points<typename decltype(t)::ResultGradient>(square(pixels, box_.result_pitch),
                                                          box_.result_tiles, points_of(results_, first + v),
                                                          p_.result_points);
        });
      });
    });
  }

 private:
  // A pair holds two terms of a sum: two channels in a convolution, and two pixels in a weight's gradient.
  void pair_sources() const {
    const Index vectors = p_.source.vectors(), slots = box_.source_slots, axis = box_.pair_axis;
    if (!gradient_) return pair_rows(sources_.data, vectors * slots, slots, sources_.vector);
    pair_pixels(sources_, vectors, slots, box_.source_pitch[axis] * p_.conv.down[axis]);
  }

  static void pair_pixels(const Planes& planes, Index vectors, Index slots, Index apart) {
    for (Index v = 0; v < vectors; ++v)
      for (Vec *at = planes.at(v), *end = at + slots - apart; at < end; ++at) *at = paired(*at, at[apart]);
  }

  winograd::Square square(Vec* pixels, const Axes& pitch) const {
    return {pixels, box_.gap[2] * pitch[2], box_.gap[3]};
  }

  template <class F>
  void for_each_plane(Range batch, F f) const {
    for (Index v = 0; v < batch.size(); ++v) f(v, pixels_.at(v));
  }

  void multiply_planes(Range vectors, const std::vector<int>& points, const Planes& b, const Planes& c,
                       const Table& rows, const Table& terms, bool add) {
    if (rows.empty()) return;
    const auto each_product = [&](const auto& multiply, const Planes& a, Index v) {
      for (Index s = 0; s < p_.sheets; ++s)
        for (const int point : points) {
          const auto at = [&](const Planes& planes) {
            return reinterpret_cast<float*>(planes.at(v, s, point));
          };
          multiply({at(a), at(b), at(c), b.vector * LANES, c.vector * LANES}, add, ahead_);
        }
    };
    if (p_.tiling.is(Form::paired))
      return each_product(Multiplier<PARTS, HAS_PAIRS>(rows, terms, vectors.size()), sources_, 0);
    if (!p_.conv.depthwise) return each_product(Multiplier<PARTS>(rows, terms, vectors.size()), sources_, 0);
    const Multiplier<LANES> lane_by_lane(rows, terms, 1);
    for (Index v = 0; v < vectors.size(); ++v) each_product(lane_by_lane, sources_.from(vectors.begin), v);
  }

  template <class T>
  __attribute__((noinline)) void to_points(winograd::Square pixels, const Table& tiles, winograd::Square to,
                                           const Mixer& mixer) {
    mixer.visit<PARTS>([&](const auto mix) QK_LAMBDA {
      for (const Pair tile : tiles) {
        ahead_.advance(TRANSFORM_CYCLES * mix.SHEETS);
        winograd::transform<T>(pixels.moved(tile.first), to.moved(tile.second), Unmixed{}, mix);
      }
    });
  }

  template <class T>
  __attribute__((noinline)) void from_points(winograd::Square from, winograd::Square pixels) {
    p_.result_points.template visit<PARTS>([&](const auto mix) QK_LAMBDA {
      for (const Pair tile : box_.result_tiles) {
        ahead_.advance(TRANSFORM_CYCLES * mix.SHEETS);
        winograd::transform<T>(from.moved(tile.second), pixels.moved(tile.first), mix);
      }
    });
  }

  static constexpr int TRANSFORM_CYCLES = 80;
  const Pass<PARTS>& p_;
  const bool gradient_;  // of the weight
  Epilogue<PARTS>* const epilogue_;
  Prefetcher ahead_;
  Window next_;
  Box box_;
  Index box_index_ = -1, group_ = 0;
  const Planes sources_, results_;
  Planes pixels_{};
  std::vector<std::int32_t> zeros_;  // source slots that are zero in every channel
  const std::vector<std::int32_t>* silent_ = nullptr;
};

}  // namespace qk::QK_SET
