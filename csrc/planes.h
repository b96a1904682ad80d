// The one layout of all scratch. A vector holds LANES / parts channels with their parts side by side, so
// odd widths waste little. A plane holds one such vector for each pixel, tile or tap.
#pragma once

#include <algorithm>

#include "simd.h"

namespace qk::QK_SET {

struct Planes {
  Vec* data;
  Index vector, sheet, point;  // strides; a point is one of Winograd's 36

  Vec* at(Index v, Index s = 0, Index p = 0) const { return data + v * vector + s * sheet + p * point; }
  Planes from(Index v) const { return {at(v), vector, sheet, point}; }
};

// Calls f(vector, lane, its number among all channels) for each channel. Vectors count through all groups.
template <class F>
void for_each_channel(Index parts, Index groups, Index channels, F f) {
  const Index width = LANES / parts, vectors = ceil_div(channels, width);
  for (Index part = 0, index = 0; part < parts; ++part)
    for (Index group = 0; group < groups; ++group)
      for (Index c = 0; c < channels; ++c) f(group * vectors + c / width, c % width * parts + part, index++);
}

// Calls f(first vector, counted from the range's start; vectors) for `batch` vectors at a time.
template <class F>
void in_batches(Range vectors, Index batch, F f) {
  for (Index v = vectors.begin; v < vectors.end; v += batch)
    f(v - vectors.begin, Range{v, std::min(v + batch, vectors.end)});
}

// Images keep together what one matrix product reads.
inline Planes image_planes(Scratch& scratch, Index vectors, Index sheets, Index points, Index items) {
  const Index point = vectors * items | 1;
  return {scratch.take<Vec>(sheets * points * point), items, points * point, point};
}

// Filters keep together what one vector of result channels needs, in the order of use.
inline Planes filter_planes(Scratch& scratch, Index vectors, Index sheets, Index points, Index taps) {
  const Index point = taps | 1, vector = sheets * points * point | 1;
  return {scratch.take<Vec>(vectors * vector), vector, points * point, point};
}

}  // namespace qk::QK_SET
