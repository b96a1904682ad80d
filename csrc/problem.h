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
constexpr Index dot(const Axes& a, const Axes& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}
constexpr Axes dense_pitch(const Axes& e) { return {e[1] * e[2] * e[3], e[2] * e[3], e[3], 1}; }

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

// A weight gradient is summed in three levels (a box, this many boxes, all), which bounds its rounding.
constexpr Index BOXES_PER_SUM = 64;

// The paired form is the direct one on pairs of bfloat16.
enum class Form { direct, paired, winograd, thin };

struct Tiling {
  Form form;
  bool aligned;   // boxes start at multiples of their size, as pooling needs
  bool trim;      // skip the taps that fall on padding; for the direct and paired forms with no `up`
  Axes box;       // result pixels that go through the cache together; whole tiles and whole strides
  Index chunks;   // pieces of a group's result channels that a box computes in turn; if thin, of groups
  Index splits;   // jobs that share those chunks
  Index slabs;    // partial sums of the weight's gradient
  bool stream;    // store the result past the cache
  bool prefetch;  // the tensors come from memory, not from a cache
  int threads;

  bool is(Form other) const { return form == other; }
};

// The pointwise layers after a convolution, as qkernels/backends/blocks.py defines them. Pointers may be
// null.
struct Tail {
  float slope;
  float gain;               // of what dropout keeps, over the size of the pool's window
  std::uint32_t threshold;  // of dropout's hash
  Axes pool;                // powers of two
  const float* table;       // an affine or slopes
  Index table_rows;
  const std::uint32_t* keys;
  float* values;         // the activations, packed
  std::uint16_t* signs;  // or only a bit for each lane that passed the activation
  float* statistics;     // two rows, to be written
};

// Strides count elements. The channels are `parts` blocks of `groups` blocks. A packed tensor has the planes'
// own layout, (batch, vectors, pixels, lanes) in float32, and `channel` leads from one vector to the next.
//
// A tail is applied on the way. Writing runs it forwards. Reading runs it backwards if it has activations,
// and otherwise applies only its affine.
struct Tensor {
  void* data;
  bool bfloat16;
  Index part, group, channel;
  Axes pixel;
  bool packed = false;
  const Tail* tail = nullptr;
};

// Null for none. It has one value per result channel, in the same order.
struct Bias {
  void* data;
  bool bfloat16;
  Index stride;
};

// One compilation of the kernels.
struct Kernels {
  int lanes;
  void (*convolve)(const Convolution&, const Tiling&, Tensor source, Tensor weight, Bias, Tensor result);
  void (*weight_gradient)(const Convolution&, const Tiling&, Tensor source, Tensor weight, Bias,
                          Tensor result);
  // These have the geometry of a convolution's result, but do not convolve.
  void (*finish)(const Convolution&, const Tiling&, Tensor result);
  void (*pack)(const Convolution&, const Tiling&, Tensor from, Tensor to);
  void (*gradient_sums)(const Convolution&, const Tiling&, Tensor gradient);
};

}  // namespace qk
