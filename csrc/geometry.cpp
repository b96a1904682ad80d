#include "geometry.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>

namespace qk {
namespace {

template <class F>
Axes each_axis(F f) {
  return {f(0), f(1), f(2), f(3)};
}

template <class F>
void for_each_position(const Axes& extent, F f) {
  for (Index n = 0; n < extent[0]; ++n)
    for (Index d = 0; d < extent[1]; ++d)
      for (Index h = 0; h < extent[2]; ++h)
        for (Index w = 0; w < extent[3]; ++w) f(Axes{n, d, h, w});
}

Axes dense_pitch(const Axes& e) { return {e[1] * e[2] * e[3], e[2] * e[3], e[3], 1}; }
Index dot(const Axes& a, const Axes& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]; }
Axes times(const Axes& a, const Axes& b) {
  return each_axis([&](int i) { return a[i] * b[i]; });
}
Axes ceil_div(const Axes& a, const Axes& b) {
  return each_axis([&](int i) { return qk::ceil_div(a[i], b[i]); });
}
Axes round_up(const Axes& a, const Axes& unit) { return times(ceil_div(a, unit), unit); }
Pair pair(Index first, Index second) { return {std::int32_t(first), std::int32_t(second)}; }

// Each position of `extent`, as its offsets under two pitches.
void list_grid(Table& table, const Axes& extent, const Axes& first, const Axes& second, Index start = 0) {
  table.resize(volume(extent));
  Pair* next = table.data();
  for_each_position(extent, [&](const Axes& at) { *next++ = pair(dot(at, first), start + dot(at, second)); });
}

// The first source position that result 0 can read, and how many positions `results` read from there.
Index first_source(const Convolution& c, int i) {
  return qk::ceil_div(c.shift[i] + std::min<Index>(0, (c.kernel[i] - 1) * c.step[i]), c.up[i]);
}
Axes source_extent(const Convolution& c, const Axes& results) {
  return each_axis([&](int i) {
    const Index far =
        (results[i] - 1) * c.down[i] + c.shift[i] + std::max<Index>(0, (c.kernel[i] - 1) * c.step[i]);
    return std::max<Index>(1, floor_div(far, c.up[i]) - first_source(c, i) + 1);
  });
}

}  // namespace

void Window::place(const Axes& size, const Axes& strides, const Axes& origin, const Axes& extent,
                   const Axes& pitch) {
  // Walk in the order of memory, whatever the order of the axes.
  std::array<int, 4> order{0, 1, 2, 3};
  const auto is_flat = [&](int i) { return (size[i] == 1) + (size[i] == 1 || strides[i] == 0); };
  std::sort(order.begin(), order.end(), [&](int a, int b) {
    return std::make_tuple(is_flat(a), strides[a], b) > std::make_tuple(is_flat(b), strides[b], a);
  });
  const int inner = order[3];
  const Index begin = std::clamp<Index>(-origin[inner], 0, extent[inner]);
  const Index end = std::clamp<Index>(size[inner] - origin[inner], begin, extent[inner]);
  step = size[inner] > 1 ? strides[inner] : 0;

  runs.clear(), inside.clear(), outside.clear();
  const auto list = [&](std::vector<std::int32_t>& slots, Index row, Index from, Index to) {
    const std::int32_t first = row + from * pitch[inner], gap = pitch[inner], count = to - from;
    slots.resize(slots.size() + count);
    std::int32_t* added = slots.data() + slots.size() - count;
    for (std::int32_t i = 0; i < count; ++i) added[i] = first + i * gap;
  };
  for_each_position({extent[order[0]], extent[order[1]], extent[order[2]], 1}, [&](const Axes& at) {
    Index row = 0, offset = (origin[inner] + begin) * step;
    bool within = begin < end;
    for (int i = 0; i < 3; ++i) {
      const Index axis = order[i], position = origin[axis] + at[i];
      within &= 0 <= position && position < size[axis];
      row += at[i] * pitch[axis];
      offset += position * strides[axis];
    }
    if (!within) return list(outside, row, 0, extent[inner]);
    list(outside, row, 0, begin), list(inside, row, begin, end), list(outside, row, end, extent[inner]);
    if (!runs.empty() && runs.back().offset + runs.back().count * step == offset) {
      runs.back().count += end - begin;
    } else {
      runs.push_back({offset, end - begin});
    }
  });
}

void Window::cover(const Axes& size, const Axes& strides) {
  place(size, strides, {}, size, dense_pitch(size));
}

Box::Box(const Convolution& conv, const Tiling& tiling, Index lanes)
    : conv_(conv),
      items_(conv),
      full_(tiling.box),
      unit_(tiling.winograd ? Axes{1, 1, TILE, TILE} : Axes{1, 1, 1, 1}),
      winograd_(tiling.winograd),
      lanes_(lanes) {
  const Axes sources = source_extent(conv, full_);
  source_pitch = dense_pitch(sources), source_slots = volume(sources) | 1;
  result_pitch = dense_pitch(full_), result_slots = volume(full_) | 1;

  // The transforms take over the taps of height and width. Those of depth stay, as further channels.
  if (winograd_) {
    items_.kernel[2] = items_.kernel[3] = 1;
    const Axes gaps = each_axis([&](int i) { return std::abs(conv.step[i]) * source_pitch[i]; });
    list_grid(reach_, conv.kernel, gaps, {});
  }
  const Axes results = ceil_div(full_, unit_), items = source_extent(items_, results);
  source_item_pitch_ = dense_pitch(items), source_items = volume(items) | 1;
  result_item_pitch_ = dense_pitch(results), result_items = volume(results) | 1;
  for_each_position(conv.up, [&](const Axes& start) {
    list_taps(phases.emplace_back(Phase{start, {}, {}}));
  });
}

Index Box::count(const Convolution& conv, const Tiling& tiling) {
  return volume(ceil_div(conv.result_size, tiling.box));
}

void Box::list_taps(Phase& phase) const {
  const Convolution& c = items_;
  Table taps;
  for_each_position(c.kernel, [&](const Axes& tap) {
    Index item = 0;
    for (int i = 0; i < 4; ++i) {
      const Index spread = phase.start[i] * c.down[i] + c.shift[i] + tap[i] * c.step[i];
      if (spread % c.up[i]) return;
      item += (spread / c.up[i] - first_source(c, i)) * source_item_pitch_[i];
    }
    taps.push_back(pair(item * lanes_, dot(tap, dense_pitch(c.kernel)) * lanes_));
  });

  const Index parts = c.parts(), filter = volume(c.kernel) * lanes_;
  phase.taps.resize(c.sources * taps.size());
  Pair* next = phase.taps.data();
  for (Index channel = 0, plane = 0; channel < c.sources; plane += source_items * lanes_)
    for (Index lane = 0; lane < lanes_ && channel < c.sources; lane += parts, ++channel)
      for (const Pair tap : taps) *next++ = pair(plane + lane + tap.first, channel * filter + tap.second);
}

void Box::list_items(const Axes& extent) {
  const Axes results = ceil_div(extent, unit_), floats = each_axis([&](int) { return lanes_; });
  const Axes from = times(source_item_pitch_, floats), to = times(result_item_pitch_, floats);
  for (Phase& phase : phases) {
    const Axes count =
        each_axis([&](int i) { return qk::ceil_div(results[i] - phase.start[i], conv_.up[i]); });
    list_grid(phase.items, count, times(from, conv_.down), times(to, conv_.up), dot(phase.start, to));
  }
  if (winograd_) {
    list_grid(source_tiles, source_extent(items_, results), times(source_pitch, unit_), source_item_pitch_);
    list_grid(result_tiles, results, times(result_pitch, unit_), result_item_pitch_);
    list_grid(corners_, extent, times(source_pitch, conv_.down), result_pitch);
  }
  listed_ = extent;
}

Axes Box::origin_of(Index index) const {
  const Axes grid = ceil_div(conv_.result_size, full_), pitch = dense_pitch(grid);
  return each_axis([&](int i) { return index / pitch[i] % grid[i] * full_[i]; });
}

Axes Box::extent_at(const Axes& origin) const {
  return each_axis([&](int i) { return std::min(full_[i], conv_.result_size[i] - origin[i]); });
}

void Box::locate(Index index, const Axes& source_strides, Window& window) const {
  const Convolution& c = conv_;
  const Axes origin = origin_of(index), whole = round_up(extent_at(origin), unit_);
  const Axes from = each_axis([&](int i) { return origin[i] * c.down[i] / c.up[i] + first_source(c, i); });
  window.place(c.source_size, source_strides, from, source_extent(c, whole), source_pitch);
}

void Box::move_to(Index index, const Axes& source_strides, const Axes& result_strides) {
  const Axes origin = origin_of(index), extent = extent_at(origin);
  if (extent != listed_) list_items(extent);
  locate(index, source_strides, source);
  result.place(conv_.result_size, result_strides, origin, round_up(extent, unit_), result_pitch);
}

const std::vector<std::int32_t>& Box::silent_results(const std::vector<std::int32_t>& zeros) {
  is_zero_.assign(source_slots, false);
  std::uint8_t* const is_zero = is_zero_.data();
  for (const auto slot : zeros) is_zero[slot] = true;
  for (const auto slot : source.outside) is_zero[slot] = true;

  silent_.clear();
  const Index centre = reach_[reach_.size() / 2].first;  // rarely padding, so it settles most results
  for (const Pair corner : corners_) {
    const auto reads_zero = [&](Pair tap) { return is_zero[corner.first + tap.first]; };
    if (is_zero[corner.first + centre] && std::all_of(reach_.begin(), reach_.end(), reads_zero))
      silent_.push_back(corner.second);
  }
  return silent_;
}

}  // namespace qk
