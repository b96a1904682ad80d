// Turns sizes, strides, padding and dilation into tables of offsets, so that the kernels know none of them.
#pragma once

#include "problem.h"

namespace qk {

constexpr Index TILE = 4, PATCH = 6;  // Winograd makes 4×4 results from 6×6 sources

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

  void place(const Axes& size, const Axes& strides, const Axes& origin, const Axes& extent,
             const Axes& pitch);
  void cover(const Axes& size, const Axes& strides);
};

// The results that use the same taps: all of them, unless the convolution spreads its source out.
// An item is what the matrix products see: a pixel, or a tile under Winograd. Offsets count floats.
struct Phase {
  Axes start;
  Table items;  // (offset in the source, offset in the result)
  Table taps;   // (offset in the source, offset in the filter), for each source channel and tap
};

// One box of results at a time, with the sources that it reads.
class Box {
 public:
  Box(const Convolution& conv, const Tiling& tiling, Index lanes);
  static Index count(const Convolution& conv, const Tiling& tiling);
  // Only where a box's sources lie.
  void locate(Index index, const Axes& source_strides, Window& window) const;
  void move_to(Index index, const Axes& source_strides, const Axes& result_strides);

  // Winograd only: the result slots that read nothing but padding and the source slots in `zeros`.
  const std::vector<std::int32_t>& silent_results(const std::vector<std::int32_t>& zeros);

  Axes source_pitch, result_pitch;
  Index source_slots, result_slots;
  Index source_items, result_items;  // odd, which spreads the planes over the cache's sets
  Window source, result;
  std::vector<Phase> phases;
  Table source_tiles, result_tiles;  // (slot of the corner, item)

 private:
  Axes origin_of(Index index) const;
  Axes extent_at(const Axes& origin) const;
  void list_taps(Phase& phase) const;
  void list_items(const Axes& extent);

  const Convolution& conv_;
  Convolution items_;  // what is left of the convolution between items
  const Axes full_, unit_;
  const bool winograd_;
  const Index lanes_;
  Axes source_item_pitch_, result_item_pitch_, listed_{};
  Table corners_, reach_;  // source slots: the first that each result reads, and the rest from there
  std::vector<std::uint8_t> is_zero_;
  std::vector<std::int32_t> silent_;
};

}  // namespace qk
