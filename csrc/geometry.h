// Turns sizes, strides, padding and dilation into tables of offsets, so that the kernels know none of them.
#pragma once

#include "problem.h"

namespace qk {

constexpr Index PATCH = 6;  // Winograd makes a tile of results from 6×6 sources

struct Pair {
  std::int32_t first, second;
};
using Table = std::vector<Pair>;

// Where the pixels of a box lie in a tensor. A pixel's slot is its place in a dense copy of the box.
struct Window {
  struct Run {  // pixels that are `step` floats apart
    Index offset, count;
  };
  Index step = 0;
  std::vector<Run> runs;
  std::vector<std::int32_t> inside;   // the slots of the runs' pixels, in order
  std::vector<std::int32_t> outside;  // the slots of the padding

  Axes origin{}, extent{}, pitch{};
  Axes first{}, last{};  // the corners of what is inside

  // Calls f(first pixel, count, its slot) for each row that is inside.
  template <class F>
  void for_each_row(F f) const {
    const Index count = last[3] - first[3] + 1, corner = dot(origin, pitch);
    if (count > 0)
      for (Axes at = first; at[0] <= last[0]; ++at[0])
        for (at[1] = first[1]; at[1] <= last[1]; ++at[1])
          for (at[2] = first[2]; at[2] <= last[2]; ++at[2]) f(at, count, dot(at, pitch) - corner);
  }

  // Sets only the corners, which is all that `for_each_row` needs.
  void bound(const Axes& size, const Axes& origin, const Axes& extent, const Axes& pitch);
  void place(const Axes& size, const Axes& strides, const Axes& origin, const Axes& extent,
             const Axes& pitch);
  void cover(const Axes& size, const Axes& strides);
};

// A matrix product, repeated at each of `points`. An item is a pixel, a tile under Winograd, or a vector
// of pixels in the thin form.
struct Product {
  Table items;  // floats to each item in (the sources, the results)
  Table taps;   // floats to each source channel's taps in (the sources, the filters)
  std::vector<int> points;
};

// One box of results at a time, with the sources that it reads.
class Box {
 public:
  Box(const Convolution& conv, const Tiling& tiling, Index lanes, bool gradient);
  static Index count(const Convolution& conv, const Tiling& tiling);
  // Only where a box's sources lie.
  void locate(Index index, const Axes& source_strides, Window& window) const;
  void locate_results(Index index, const Axes& result_strides, Window& window) const;
  void move_to(Index index, const Axes& source_strides, const Axes& result_strides);

  // Winograd only: the result slots that read nothing but padding and the source slots in `zeros`.
  const std::vector<std::int32_t>& silent_results(const std::vector<std::int32_t>& zeros);

  const int pair_axis;  // a paired weight gradient pairs each pixel with the next on this axis; otherwise -1
  const Axes gap;       // between the pixels of a tile
  Axes source_pitch, result_pitch;
  Index source_slots, result_slots;
  Index source_items, result_items;  // odd, which spreads the planes over the cache's sets
  Window source, result;
  std::vector<Product> products;
  Table source_tiles, result_tiles;  // (slot of the corner, item)

 private:
  // On one axis, results that use the same taps: `count` of them from `first`, `up` apart.
  struct Span {
    Index first, count, first_tap, tap_count;
    bool operator==(const Span& o) const {
      return first == o.first && count == o.count && first_tap == o.first_tap && tap_count == o.tap_count;
    }
  };
  using Spans = std::array<std::vector<Span>, 4>;

  Axes origin_of(Index index) const;
  Axes extent_at(const Axes& origin) const;
  Axes items_in(const Axes& extent) const;
  void place(Window& window, const Axes& size, const Axes& strides, const Axes& origin, const Axes& extent,
             const Axes& pitch) const;
  std::vector<Span> spans_along(int axis, Index origin, Index extent) const;
  Index source_offset(const Axes& item) const;  // in floats
  Index result_offset(const Axes& item) const;
  Table list_taps(const Axes& first_result, const Axes& first_tap, const Axes& tap_count) const;
  void list_products();
  void list_tiles(const Axes& extent);
  void drop_unused_points(const Axes& extent);

  const Convolution& conv_;
  Convolution items_;  // what is left of the convolution between items
  const Tiling& tiling_;
  const Axes unit_;  // windows of results are whole multiples of this
  const Index lanes_;
  const bool gradient_;
  Axes source_item_pitch_, result_item_pitch_, lead_{};
  Axes extent_{};  // the tables are rebuilt only when this or the spans change
  Spans spans_;
  Table corners_, reach_;  // source slots: the first that each result reads, and the rest from there
  std::vector<std::uint8_t> is_zero_;
  std::vector<std::int32_t> silent_;
};

}  // namespace qk
