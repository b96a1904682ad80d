// The two passes, as loops over boxes and chunks. This file is compiled once for each instruction set,
// into the namespace QK_SET.
#include "threads.h"
#include "workspace.h"

namespace qk::QK_SET {
namespace {

// A weight gradient is summed in three levels (a box, this many boxes, all), which bounds its rounding.
constexpr Index BOXES_PER_SUM = 64;

// Calls f(group, vectors, first vector counted through all groups) for a job among groups × chunks.
template <int PARTS, class F>
void for_each_chunk(const Pass<PARTS>& p, Jobs& jobs, F f) {
  while (const auto job = jobs.next()) {
    const Index group = *job / p.tiling.chunks;
    const Range chunk = p.chunk(*job % p.tiling.chunks);
    f(group, chunk, group * p.vectors + chunk.begin);
  }
}

template <int PARTS>
void convolve(const Pass<PARTS>& p, Bias bias) {
  const Tiling& t = p.tiling;
  const Index groups = p.conv.groups;
  Scratch shared;

  Vec* const biases = shared.take<Vec>(groups * p.vectors);
  std::fill_n(biases, groups * p.vectors, Vec{});
  if (bias.data) p.for_each_channel([&](Index v, Index lane, Index i) { biases[v][lane] = bias.data[i * bias.stride]; });

  const Planes packed = filter_planes(shared, t.share_weights ? groups * p.vectors : 0, p.sheets, p.points, p.filter_items);
  if (t.share_weights)
    in_parallel(t.threads, groups * t.chunks, [&](Jobs& jobs) {
      Scratch scratch;
      const FilterPacker<PARTS> packer(p, scratch);
      for_each_chunk(p, jobs, [&](Index group, Range chunk, Index v) { packer.pack(group, chunk, packed.from(v)); });
    });

  in_parallel(t.threads, p.boxes * groups * t.splits, [&](Jobs& jobs) {
    Scratch scratch;
    Workspace<PARTS> work(p, scratch);
    std::optional<FilterPacker<PARTS>> packer;
    if (!t.share_weights) packer.emplace(p, scratch);
    const Planes own = filter_planes(scratch, packer ? p.chunk_vectors : 0, p.sheets, p.points, p.filter_items);

    while (const auto job = jobs.next()) {
      const Index group = *job / t.splits % groups;
      const Range chunks = p.split(*job % t.splits);
      work.load_sources(*job / t.splits / groups, group, true);
      for (Index i = chunks.begin; i < chunks.end; ++i) {
        const Range chunk = p.chunk(i);
        const Index v = group * p.vectors + chunk.begin;
        if (packer) packer->pack(group, chunk, own);
        work.convolve(chunk.size(), packer ? own : packed.from(v));
        work.store_results(chunk, biases + v);
      }
    }
    finish_streaming();
  });
}

// totals (+)= sums, transformed back to taps.
template <int PARTS>
void add_to_totals(const Pass<PARTS>& p, Index vectors, const Planes& sums, const Planes& totals, bool add) {
  for (Index v = 0; v < vectors; ++v)
    for (Index s = 0; s < p.sheets; ++s) {
      Vec* const total = totals.at(v, s);
      if (!add) std::fill_n(total, p.filter_slots, Vec{});
      for (Index item = 0; item < p.filter_items; ++item) {
        if (p.tiling.winograd) {
          winograd::transform<winograd::FilterGradient, true>(points_of(sums, v, s, item), {total + 9 * item, 3, 1});
        } else {
          total[item] += sums.at(v, s)[item];
        }
      }
    }
}

// Each slab of boxes has its own totals, and they are added in order, so the result does not depend on
// which thread ran what.
template <int PARTS>
void weight_gradient(const Pass<PARTS>& p, Bias bias) {
  const Tiling& t = p.tiling;
  const Index groups = p.conv.groups, all_vectors = groups * p.vectors;
  Scratch shared;
  const Planes totals = filter_planes(shared, t.slabs * all_vectors, p.sheets, 1, p.filter_slots);
  double* const bias_totals = shared.take<double>(t.slabs * all_vectors * LANES);
  std::fill_n(bias_totals, t.slabs * all_vectors * LANES, 0.0);

  in_parallel(t.threads, t.slabs * groups * t.splits, [&](Jobs& jobs) {
    Scratch scratch;
    Workspace<PARTS> work(p, scratch);
    // With one box in a slab, a chunk's sums are finished at once and the next chunk reuses their place.
    const bool keep = p.boxes > t.slabs;
    const Index kept = p.chunk_vectors * (keep ? ceil_div(t.chunks, t.splits) : 1);
    const Planes all_sums = filter_planes(scratch, kept, p.sheets, p.points, p.filter_items);
    Vec* const bias_sums = scratch.take<Vec>(p.chunk_vectors);

    while (const auto job = jobs.next()) {
      const Index slab = *job / t.splits / groups, group = *job / t.splits % groups;
      const Range chunks = p.split(*job % t.splits), boxes = Range{0, p.boxes}.piece(slab, t.slabs);
      for (Index n = 0; n < boxes.size(); ++n) {
        work.load_sources(boxes.begin + n, group, false);
        for (Index i = chunks.begin; i < chunks.end; ++i) {
          const Range chunk = p.chunk(i);
          const Index v = slab * all_vectors + group * p.vectors + chunk.begin;
          const Planes sums = all_sums.from(keep ? chunk.begin - p.chunk(chunks.begin).begin : 0);
          std::fill_n(bias_sums, chunk.size(), Vec{});
          work.load_results(chunk, bias_sums);
          for (Index j = 0; j < chunk.size(); ++j)
            for (int lane = 0; lane < LANES; ++lane) bias_totals[(v + j) * LANES + lane] += bias_sums[j][lane];
          work.correlate(chunk.size(), sums, n % BOXES_PER_SUM > 0);
          if ((n + 1) % BOXES_PER_SUM == 0 || n + 1 == boxes.size())
            add_to_totals(p, chunk.size(), sums, totals.from(v), n >= BOXES_PER_SUM);
        }
      }
    }
  });

  in_parallel(t.threads, groups * t.chunks, [&](Jobs& jobs) {
    Window window;
    window.cover(p.conv.filter(), p.weight.strides());
    for_each_chunk(p, jobs, [&](Index group, Range chunk, Index first) {
      for (Index slab = 1; slab < t.slabs; ++slab)
        for (Index v = first; v < first + chunk.size(); ++v)
          for (Index s = 0; s < p.sheets; ++s) {
            Vec *const total = totals.at(v, s), *const more = totals.at(slab * all_vectors + v, s);
            for (Index slot = 0; slot < p.filter_slots; ++slot) total[slot] += more[slot];
          }
      p.weight.scatter(window, group, chunk, totals.from(first));
    });
  });

  if (bias.data)
    p.for_each_channel([&](Index v, Index lane, Index i) {
      double total = 0;
      for (Index slab = 0; slab < t.slabs; ++slab) total += bias_totals[(slab * all_vectors + v) * LANES + lane];
      bias.data[i * bias.stride] = total;
    });
}

template <void (*REAL)(const Pass<1>&, Bias), void (*QUATERNION)(const Pass<4>&, Bias)>
void by_parts(const Convolution& c, const Tiling& t, Tensor source, Tensor weight, Bias bias, Tensor result) {
  if (c.parts() == 1) return REAL({c, t, source, weight, result}, bias);
  QUATERNION({c, t, source, weight, result}, bias);
}

}  // namespace

extern const Kernels kernels{LANES, by_parts<convolve<1>, convolve<4>>,
                             by_parts<weight_gradient<1>, weight_gradient<4>>};

}  // namespace qk::QK_SET
