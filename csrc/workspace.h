// One thread's scratch, and the steps between a tensor and the matrix products. The direct form multiplies
// the gathered pixels as they are. Winograd's transforms them first, a few planes at a time.
#pragma once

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
        source(source, c.sources, c.source_mix),
        weight(weight, c.results, c.weight_mix),
        result(result, c.results, c.result_mix),
        sheets(c.sheets()),
        points(t.winograd ? PATCH * PATCH : 1),
        filter_slots(volume(c.filter())),
        filter_items(t.winograd ? filter_slots / 9 : filter_slots),
        vectors(this->result.vectors()),
        chunk_vectors(ceil_div(vectors, t.chunks)),
        boxes(Box::count(c, t)) {}

  Range chunk(Index i) const { return Range{0, vectors}.piece(i, tiling.chunks); }
  Range split(Index i) const { return Range{0, tiling.chunks}.piece(i, tiling.splits); }

  // Calls f(vector, lane, index in the bias) for each result channel. Vectors count through all groups.
  template <class F>
  void for_each_channel(F f) const {
    constexpr int WIDTH = LANES / PARTS;
    for (Index part = 0, index = 0; part < PARTS; ++part)
      for (Index group = 0; group < conv.groups; ++group)
        for (Index c = 0; c < conv.results; ++c) f(group * vectors + c / WIDTH, c % WIDTH * PARTS + part, index++);
  }

  const Convolution& conv;
  const Tiling& tiling;
  const Operand<PARTS> source, weight, result;
  const Index sheets, points, filter_slots, filter_items, vectors, chunk_vectors, boxes;
};

inline winograd::Square points_of(const Planes& planes, Index v, Index sheet, Index item) {
  return {planes.at(v, sheet) + item, PATCH * planes.point, planes.point};
}

// Calls f(first vector, counted from the range's start; vectors) for `batch` vectors at a time.
template <class F>
void in_batches(Range vectors, Index batch, F f) {
  for (Index v = vectors.begin; v < vectors.end; v += batch)
    f(v - vectors.begin, Range{v, std::min(v + batch, vectors.end)});
}

// Mixes and transforms weights.
template <int PARTS>
class FilterPacker {
 public:
  FilterPacker(const Pass<PARTS>& pass, Scratch& scratch) : p_(pass) {
    window_.cover(p_.conv.filter(), p_.weight.strides());
    if (p_.tiling.winograd) taps_ = filter_planes(scratch, p_.weight.batch(window_), p_.sheets, 1, p_.filter_slots);
  }

  void pack(Index group, Range vectors, Planes to) const {
    if (!p_.tiling.winograd) return p_.weight.gather(window_, group, vectors, to);
    const Index turn = p_.conv.step[3];  // -1 turns the filter half a circle, for an input gradient
    in_batches(vectors, p_.weight.batch(window_), [&](Index first, Range batch) {
      p_.weight.gather(window_, group, batch, taps_);
      for (Index v = 0; v < batch.size(); ++v)
        for (Index s = 0; s < p_.sheets; ++s)
          for (Index item = 0; item < p_.filter_items; ++item)
            winograd::transform<winograd::Filter>({taps_.at(v, s) + 9 * item + 4 - 4 * turn, 3 * turn, turn},
                                                  points_of(to, first + v, s, item));
    });
  }

 private:
  const Pass<PARTS>& p_;
  Window window_;
  Planes taps_{};
};

template <int PARTS>
class Workspace {
 public:
  Workspace(const Pass<PARTS>& pass, Scratch& scratch)
      : p_(pass),
        box_(pass.conv, pass.tiling, LANES),
        sources_(image_planes(scratch, p_.source.vectors(), p_.sheets, p_.points, box_.source_items)),
        results_(image_planes(scratch, p_.chunk_vectors, p_.sheets, p_.points, box_.result_items)) {
    if (p_.tiling.winograd)
      pixels_ = filter_planes(scratch, PARTS, p_.sheets, 1, std::max(box_.source_slots, box_.result_slots));
  }

  // Moves to a box and reads its sources. `find_zeros` prepares for `store_results`.
  void load_sources(Index box, Index group, bool find_zeros) {
    if (box != box_index_) box_.move_to(box_index_ = box, p_.source.strides(), p_.result.strides());
    group_ = group;
    const Range all{0, p_.source.vectors()};
    if (!p_.tiling.winograd) return p_.source.gather(box_.source, group, all, sources_);

    zeros_.clear();
    if (find_zeros) zeros_ = box_.source.inside;
    in_batches(all, p_.source.batch(box_.source), [&](Index first, Range batch) {
      p_.source.gather(box_.source, group, batch, pixels_);
      for_each_plane(batch, [&](Index v, Index s, Vec* pixels) {
        const auto not_zero = [&](std::int32_t slot) { return !is_zero(pixels[slot]); };
        zeros_.erase(std::remove_if(zeros_.begin(), zeros_.end(), not_zero), zeros_.end());
        to_points<winograd::Source>(pixels, box_.source_pitch[2], box_.source_tiles, points_of(sources_, first + v, s, 0));
      });
    });
    if (find_zeros) silent_ = &box_.silent_results(zeros_);
  }

  // results = sources ⋆ filters
  void convolve(Index vectors, const Planes& filters) {
    for_each_product(filters, results_, [&](const Factors& factors) {
      for (const Phase& phase : box_.phases) multiply<PARTS>(factors, phase.items, phase.taps, vectors, false);
    });
  }

  // filters (+)= sources ⋆ results
  void correlate(Index vectors, const Planes& filters, bool add) {
    const Phase& phase = box_.phases[0];
    for_each_product(results_, filters,
                     [&](const Factors& factors) { multiply<PARTS>(factors, phase.taps, phase.items, vectors, add); });
  }

  void store_results(Range vectors, const Vec* bias) {
    if (!p_.tiling.winograd) return p_.result.scatter(box_.result, group_, vectors, results_, bias, p_.tiling.stream);
    in_batches(vectors, p_.result.batch(box_.result), [&](Index first, Range batch) {
      for_each_plane(batch, [&](Index v, Index s, Vec* pixels) {
        from_points(points_of(results_, first + v, s, 0), box_.result_tiles, pixels, box_.result_pitch[2]);
        // Rounding leaks from a tile's other pixels into a zero background. A product keeps a weight's NaN.
        for (const auto slot : *silent_) pixels[slot] *= 0;
      });
      p_.result.scatter(box_.result, group_, batch, pixels_, bias ? bias + first : nullptr, p_.tiling.stream);
    });
  }

  // Reads the gradient of the results, and adds up each channel in `sums`.
  void load_results(Range vectors, Vec* sums) {
    if (!p_.tiling.winograd) return p_.result.gather(box_.result, group_, vectors, results_, sums);
    in_batches(vectors, p_.result.batch(box_.result), [&](Index first, Range batch) {
      p_.result.gather(box_.result, group_, batch, pixels_, sums + first);
      for_each_plane(batch, [&](Index v, Index s, Vec* pixels) {
        to_points<winograd::ResultGradient>(pixels, box_.result_pitch[2], box_.result_tiles,
                                            points_of(results_, first + v, s, 0));
      });
    });
  }

 private:
  template <class F>
  void for_each_plane(Range batch, F f) const {
    for (Index v = 0; v < batch.size(); ++v)
      for (Index s = 0; s < p_.sheets; ++s) f(v, s, pixels_.at(v, s));
  }

  template <class F>
  void for_each_product(const Planes& b, const Planes& c, F f) const {
    for (Index s = 0; s < p_.sheets; ++s)
      for (Index point = 0; point < p_.points; ++point) {
        const auto floats = [&](const Planes& planes) { return reinterpret_cast<float*>(planes.at(0, s, point)); };
        f(Factors{floats(sources_), floats(b), floats(c), b.vector * LANES, c.vector * LANES});
      }
  }

  template <class T>
  __attribute__((noinline)) static void to_points(Vec* pixels, Index row, const Table& tiles, winograd::Square to) {
    for (const Pair tile : tiles)
      winograd::transform<T>({pixels + tile.first, row, 1}, {to.corner + tile.second, to.row, to.column});
  }

  __attribute__((noinline)) static void from_points(winograd::Square from, const Table& tiles, Vec* pixels, Index row) {
    for (const Pair tile : tiles)
      winograd::transform<winograd::Result>({from.corner + tile.second, from.row, from.column}, {pixels + tile.first, row, 1});
  }

  const Pass<PARTS>& p_;
  Box box_;
  Index box_index_ = -1, group_ = 0;
  const Planes sources_, results_;
  Planes pixels_{};
  std::vector<std::int32_t> zeros_;  // source slots that are zero in every channel
  const std::vector<std::int32_t>* silent_ = nullptr;
};

}  // namespace qk::QK_SET
