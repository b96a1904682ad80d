#include "geometry.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <tuple>

namespace qk {
namespace {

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

Index paired_channels(const Convolution& c, Index lanes) {
  const Index width = lanes / c.parts();
  return c.sources / (2 * width) * width + std::min(width, c.sources % (2 * width));
}

int innermost_axis(const Axes& box) {
  int axis = 3;
  while (axis > 0 && box[axis] == 1) --axis;
  return axis;
}

}  // namespace

void Window::bound(const Axes& size, const Axes& origin, const Axes& extent, const Axes& pitch) {
  this->origin = origin, this->extent = extent, this->pitch = pitch;
  first = each_axis([&](int i) { return std::max<Index>(origin[i], 0); });
  last = each_axis([&](int i) { return std::min(origin[i] + extent[i], size[i]) - 1; });
}

void Window::place(const Axes& size, const Axes& strides, const Axes& origin, const Axes& extent,
                   const Axes& pitch) {
  bound(size, origin, extent, pitch);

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

Box::Box(const Convolution& conv, const Tiling& tiling, Index lanes, bool gradient)
    : pair_axis(tiling.is(Form::paired) && gradient ? innermost_axis(tiling.box) : -1),
      gap(each_axis([&](int i) { return tiling.is(Form::winograd) && i >= 2 ? std::abs(conv.step[i]) : 1; })),
      conv_(conv),
      items_(conv),
      tiling_(tiling),
      unit_(each_axis([&](int i) -> Index {
        if (tiling.is(Form::winograd) && i >= 2) return (PATCH + 1 - conv.kernel[i]) * gap[i];
        return i == pair_axis ? 2 : 1;
      })),
      lanes_(lanes),
      gradient_(gradient) {
  const Axes sources = source_extent(conv, tiling_.box);
  source_pitch = dense_pitch(sources), source_slots = volume(sources) | 1;
  result_pitch = dense_pitch(tiling_.box), result_slots = volume(tiling_.box) | 1;

  if (tiling.is(Form::thin)) {
    // Each phase of a plane is an odd number of vectors. The last tap of its last item reads a spare one.
    const auto lay_out = [&](Axes extent, Index row_unit, Index phases, Axes& pitch) {
      extent[3] = qk::ceil_div(extent[3], row_unit * phases) * row_unit * phases;
      pitch = dense_pitch(extent);
      return ((qk::ceil_div(volume(extent), lanes * phases) + 1) | 1) * lanes * phases;
    };
    source_slots = lay_out(sources, 1, conv.down[3], source_pitch);
    result_slots = lay_out(tiling.box, lanes, conv.up[3], result_pitch);
  }

  // Each vector of source channels is paired with the next.
  if (tiling.is(Form::paired) && !gradient) items_.sources = paired_channels(conv, lanes);

  // The transforms take over the taps of height and width. Those of depth stay, as further channels.
  if (tiling.is(Form::winograd)) {
    items_.kernel[2] = items_.kernel[3] = 1;
    const Axes gaps = each_axis([&](int i) { return std::abs(conv.step[i]) * source_pitch[i]; });
    list_grid(reach_, conv.kernel, gaps, {});
    // Where there is room, the tiles start one pixel early, so that both ends have points to drop.
    for (int i : {2, 3})
      lead_[i] = !tiling.aligned && gap[i] == 1 && tiling.box[i] >= conv.result_size[i] + 2 &&
                 conv.result_size[i] > unit_[i];
  }
  const Axes results = items_in(tiling_.box), items = source_extent(items_, results);
  source_item_pitch_ = dense_pitch(items), source_items = volume(items) | 1;
  result_item_pitch_ = dense_pitch(results), result_items = volume(results) | 1;
}

Index Box::count(const Convolution& conv, const Tiling& tiling) {
  return volume(ceil_div(conv.result_size, tiling.box));
}

// Under a dilation, `gap` tiles interleave in each unit.
Axes Box::items_in(const Axes& extent) const {
  if (!tiling_.is(Form::winograd)) return round_up(extent, unit_);
  return each_axis(
      [&](int i) { return extent[i] / unit_[i] * gap[i] + std::min(gap[i], extent[i] % unit_[i]); });
}

// A spread source gives one span for each phase of the stride. Trimming cuts spans where taps leave the
// image, so that no product reads padding; a weight gradient needs each tap in one product only.
std::vector<Box::Span> Box::spans_along(int axis, Index origin, Index extent) const {
  const Convolution& c = items_;
  const Index taps = c.kernel[axis], up = c.up[axis], down = c.down[axis];
  std::vector<Span> spans;
  if (!tiling_.trim) {
    for (Index first = 0; first < std::min(up, extent); ++first)
      spans.push_back({first, qk::ceil_div(extent - first, up), 0, taps});
    return spans;
  }

  std::vector<Index> cuts{0, extent};
  for (Index tap = 0; tap < taps; ++tap) {
    const Index start = origin * down + c.shift[axis] + tap * c.step[axis];
    Index first = std::clamp<Index>(qk::ceil_div(-start, down), 0, extent);
    Index end = std::clamp(qk::ceil_div(c.source_size[axis] - start, down), first, extent);
    if (axis == pair_axis) first -= first % 2, end += end % 2;
    spans.push_back({first, end - first, tap, 1});
    cuts.insert(cuts.end(), {first, end});
  }
  if (gradient_) return spans;

  std::sort(cuts.begin(), cuts.end());
  std::vector<Span> pieces;
  for (std::size_t i = 1; i < cuts.size(); ++i) {
    Span piece{cuts[i - 1], cuts[i] - cuts[i - 1], 0, 0};
    for (const Span& tap : spans)
      if (tap.first <= piece.first && piece.first < tap.first + tap.count && piece.tap_count++ == 0)
        piece.first_tap = tap.first_tap;
    if (piece.count) pieces.push_back(piece);
  }
  return pieces;
}

// A thin plane holds its columns apart by their phase under the stride, so that a vector's are adjacent.
Index Box::source_offset(const Axes& item) const {
  if (!tiling_.is(Form::thin)) return dot(item, source_item_pitch_) * lanes_;
  return (dot(item, source_pitch) + item[3] % conv_.down[3] * (source_slots - 1)) / conv_.down[3];
}

Index Box::result_offset(const Axes& item) const {
  if (!tiling_.is(Form::thin)) return dot(item, result_item_pitch_) * lanes_;
  return (dot(item, result_pitch) + item[3] % conv_.up[3] * (result_slots - 1)) / conv_.up[3];
}

Table Box::list_taps(const Axes& first_result, const Axes& first_tap, const Axes& tap_count) const {
  const Convolution& c = items_;
  Table taps;
  for_each_position(tap_count, [&](const Axes& at) {
    const Axes tap = each_axis([&](int i) { return first_tap[i] + at[i]; });
    Axes item;
    for (int i = 0; i < 4; ++i) {
      const Index spread = first_result[i] * c.down[i] + c.shift[i] + tap[i] * c.step[i];
      if (spread % c.up[i]) return;
      item[i] = spread / c.up[i] - first_source(c, i);
    }
    taps.push_back(pair(source_offset(item), dot(tap, dense_pitch(c.kernel)) * lanes_));
  });

  const bool thin = tiling_.is(Form::thin);
  const Index width = thin ? lanes_ : c.parts(), filter = volume(c.kernel) * lanes_;
  const Index next_plane = thin ? source_slots : source_items * lanes_;
  Table all(c.sources * taps.size());
  Pair* next = all.data();
  for (Index channel = 0, plane = 0; channel < c.sources; plane += next_plane)
    for (Index lane = 0; lane < lanes_ && channel < c.sources; lane += width, ++channel)
      for (const Pair tap : taps) *next++ = pair(plane + lane + tap.first, channel * filter + tap.second);
  return all;
}

void Box::list_products() {
  // An item stands for this many results of a span on each axis.
  const Axes every = each_axis([&](int i) {
    return i == pair_axis ? 2 : i == 3 && tiling_.is(Form::thin) ? lanes_ : 1;
  });
  const auto along = [&](int axis, const Axes& stride) {
    return each_axis([&](int i) { return i == axis ? every[i] * stride[i] : 0; });
  };
  const Axes from = each_axis([&](int i) { return source_offset(along(i, conv_.down)); });
  const Axes to = each_axis([&](int i) { return result_offset(along(i, conv_.up)); });
  products.clear();
  for_each_position(each_axis([&](int i) { return Index(spans_[i].size()); }), [&](const Axes& at) {
    const auto of = [&](Index Span::*field) {
      return each_axis([&](int i) { return spans_[i][at[i]].*field; });
    };
    const Axes first = of(&Span::first);
    Product product{{}, list_taps(first, of(&Span::first_tap), of(&Span::tap_count)), {0}};
    list_grid(product.items, ceil_div(of(&Span::count), every), from, to, result_offset(first));
    products.push_back(std::move(product));
  });
}

void Box::list_tiles(const Axes& extent) {
  const auto list = [&](Table& table, const Axes& tiles, const Axes& pitch, const Axes& item_pitch) {
    table.clear();
    for_each_position(tiles, [&](const Axes& at) {
      const Axes corner = each_axis([&](int i) { return at[i] / gap[i] * unit_[i] + at[i] % gap[i]; });
      table.push_back(pair(dot(corner, pitch), dot(at, item_pitch)));
    });
  };
  list(source_tiles, source_extent(items_, items_in(extent)), source_pitch, source_item_pitch_);
  list(result_tiles, items_in(extent), result_pitch, result_item_pitch_);
  list_grid(corners_, extent, source_pitch, result_pitch);
}

// On each axis, the first point serves only a tile's first result, and the last only its last. A tile that
// hangs over the image's edge needs no product there: 7×7 takes 121 products, not 144.
void Box::drop_unused_points(const Axes& extent) {
  const Axes tiles = items_in(extent);
  const Axes whole =
      items_in(each_axis([&](int i) { return std::max<Index>(0, extent[i] - unit_[i] + gap[i]); }));
  const auto users = [&](int axis, int point) {
    return std::pair<Index, Index>(point == 0 && lead_[axis], (point == PATCH - 1 ? whole : tiles)[axis]);
  };
  std::map<decltype(std::pair(users(2, 0), users(3, 0))), std::vector<int>> points;
  for (int point = 0; point < PATCH * PATCH; ++point)
    points[{users(2, point / PATCH), users(3, point % PATCH)}].push_back(point);

  const Product all = std::move(products[0]);
  products.clear();
  for (auto& [ranges, same] : points) {
    const auto rows = ranges.first, columns = ranges.second;
    Table items;
    const Pair* item = all.items.data();
    for_each_position(tiles, [&](const Axes& at) {
      if (rows.first <= at[2] && at[2] < rows.second && columns.first <= at[3] && at[3] < columns.second)
        items.push_back(*item);
      ++item;
    });
    products.push_back({std::move(items), all.taps, std::move(same)});
  }
}

Axes Box::origin_of(Index index) const {
  const Axes grid = ceil_div(conv_.result_size, tiling_.box), pitch = dense_pitch(grid);
  return each_axis([&](int i) { return index / pitch[i] % grid[i] * tiling_.box[i] - lead_[i]; });
}

Axes Box::extent_at(const Axes& origin) const {
  return each_axis([&](int i) { return std::min(tiling_.box[i], conv_.result_size[i] - origin[i]); });
}

void Box::place(Window& window, const Axes& size, const Axes& strides, const Axes& origin, const Axes& extent,
                const Axes& pitch) const {
  if (tiling_.is(Form::thin)) return window.bound(size, origin, extent, pitch);
  window.place(size, strides, origin, extent, pitch);
}

void Box::locate(Index index, const Axes& source_strides, Window& window) const {
  const Convolution& c = conv_;
  const Axes origin = origin_of(index), whole = round_up(extent_at(origin), unit_);
  const Axes from = each_axis([&](int i) { return origin[i] * c.down[i] / c.up[i] + first_source(c, i); });
  place(window, c.source_size, source_strides, from, source_extent(c, whole), source_pitch);
}

void Box::locate_results(Index index, const Axes& result_strides, Window& window) const {
  const Axes origin = origin_of(index);
  place(window, conv_.result_size, result_strides, origin, round_up(extent_at(origin), unit_), result_pitch);
}

void Box::move_to(Index index, const Axes& source_strides, const Axes& result_strides) {
  const Axes origin = origin_of(index), extent = extent_at(origin);
  Spans spans;
  const Axes items = items_in(extent);
  for (int i = 0; i < 4; ++i) spans[i] = spans_along(i, origin[i], items[i]);
  if (extent != extent_ || spans != spans_) {
    extent_ = extent, spans_ = std::move(spans);
    list_products();
    if (tiling_.is(Form::winograd)) list_tiles(extent), drop_unused_points(extent);
  }
  locate(index, source_strides, source);
  if (tiling_.trim && pair_axis < 0) source.outside.clear();
  locate_results(index, result_strides, result);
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
