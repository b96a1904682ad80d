// The one layout of all scratch. A vector holds LANES / parts channels with their parts side by side, so
// odd widths waste little. A plane holds one such vector for each pixel, tile or tap.
#pragma once

#include "simd.h"

namespace qk::QK_SET {

struct Planes {
  Vec* data;
  Index vector, sheet, point;  // strides; a point is one of Winograd's 36

  Vec* at(Index v, Index s = 0, Index p = 0) const { return data + v * vector + s * sheet + p * point; }
  Planes from(Index v) const { return {at(v), vector, sheet, point}; }
};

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
