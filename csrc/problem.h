// What Python tells the kernels: the convolution, how to cut it up, and where its tensors lie.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace qk {

using Index = std::int64_t;
using Axes = std::array<Index, 4>;            // batch, depth, height, width
using Mix = std::vector<std::vector<float>>;  // (rank, parts)

constexpr Index ceil_div(Index n, Index d) { return n >= 0 ? (n + d - 1) / d : n / d; }
constexpr Index floor_div(Index n, Index d) { return -ceil_div(-n, d); }
constexpr Index volume(const Axes& a) { return a[0] * a[1] * a[2] * a[3]; }

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
  // The i-th of n nearly equal pieces.
  Range piece(Index i, Index n) const { return {begin + size() * i / n, begin + size() * (i + 1) / n}; }
};

// result = result_mixᵀ · conv(source_mix · source, weight_mix · weight). On each axis, tap t joins the
// source position s to the result position r where  s·up = r·down + shift + t·step.
// An input gradient is such a convolution too, with `up` as its stride and a negative `step`.
struct Convolution {
  Mix source_mix, weight_mix, result_mix;
  Index groups, sources, results;  // channels are those of one part of one group
  bool depthwise;                  // each result channel reads only the source channel of its own number
  Axes source_size, result_size, kernel, down, up, shift, step;

  Index source_channels() const { return depthwise ? results : sources; }
  Index parts() const { return source_mix[0].size(); }
  // The real convolutions run `parts` at a time, side by side in a vector. A sheet is one such set.
  Index sheets() const { return source_mix.size() / parts(); }
  // A weight is read like an image, whose channels are the result's and whose pixels are these.
  Axes filter() const { return {sources, kernel[1], kernel[2], kernel[3]}; }
};

struct Tiling {
  bool winograd;
  bool trim;      // skip the taps that fall on padding; for the direct form with no `up`
  Axes box;       // result pixels that go through the cache together; whole tiles and whole strides
  Index chunks;   // pieces of a group's result channels that a box computes in turn
  Index splits;   // jobs that share those chunks
  Index slabs;    // partial sums of the weight's gradient
  bool stream;    // store the result past the cache
  bool prefetch;  // the tensors come from memory, not from a cache
  int threads;
};

// Strides count floats. The channels are `parts` blocks of `groups` blocks.
struct Tensor {
  float* data;
  Index part, group, channel;
  Axes pixel;
};

// Null for none. It has one value per result channel, in the same order.
struct Bias {
  float* data;
  Index stride;
};

// One compilation of the kernels.
struct Kernels {
  int lanes;
  void (*convolve)(const Convolution&, const Tiling&, Tensor source, Tensor weight, Bias, Tensor result);
  void (*weight_gradient)(const Convolution&, const Tiling&, Tensor source, Tensor weight, Bias,
                          Tensor result);
};

}  // namespace qk
