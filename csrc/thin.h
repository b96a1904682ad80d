// The thin form, for groups whose few channels would leave most of a vector empty. Its lanes run over
// the pixels of a row, and each weight fills a whole vector. A stride in width must be 1, 2 or 4.
#pragma once

#include <numeric>

#include "multiply.h"
#include "rows.h"
#include "threads.h"

namespace qk::QK_SET::thin {

// What all threads of a pass share. A chunk is some whole groups.
struct Pass {
  Pass(const Convolution& c, const Tiling& t, Tensor source, Tensor weight, Tensor result)
      : conv(c),
        tiling(t),
        source(source, c, c.source_size),
        result(result, c, c.result_size),
        weight(weight),
        groups(c.depthwise ? c.results : c.groups),
        results(c.depthwise ? 1 : c.results),
        chunk_groups(ceil_div(groups, t.chunks)),
        rank(c.weight_mix.size()),
        group_taps(results * volume(c.filter())),
        boxes(Box::count(c, t)) {}

  Range chunk(Index i) const { return Range{0, groups}.piece(i, tiling.chunks); }

  // Calls f(where its first part lies, its number) for each tap of a group's filters.
  template <class F>
  void for_each_tap(Index group, F f) const {
    with_elements(weight, [&](auto* data) {
      data += group * (conv.depthwise ? weight.channel : weight.group);
      for (Index r = 0, tap = 0; r < results; ++r)
        for_each_position(conv.filter(), [&](const Axes& at) {
          f(data + r * weight.channel + dot(at, weight.pixel), tap++);
        });
    });
  }

  const Convolution& conv;
  const Tiling& tiling;
  const Rows source, result;
  const Tensor weight;
  const Index groups, results, chunk_groups, rank, group_taps, boxes;
};

// One thread's. Filters are (group, real convolution, result, source, tap), with a whole vector for each.
template <int PARTS, int RANK>
class Workspace {
 public:
  Workspace(const Pass& pass, Scratch& scratch)
      : p_(pass),
        box_(pass.conv, pass.tiling, LANES, false),
        source_mixer_(pass.conv.source_mix),
        result_mixer_(pass.conv.result_mix),
        sources_(planes(scratch, p_.conv.sources, box_.source_slots)),
        results_(planes(scratch, p_.results, box_.result_slots)),
        filters_(scratch.take<Vec>(p_.chunk_groups * RANK * p_.group_taps)),
        sums_(scratch.take<Vec>(PARTS * p_.chunk_groups * p_.results)),
        spare_(scratch.take<Vec>(std::max(box_.source_slots, box_.result_slots) / LANES)) {}

  void take_chunk(Index chunk) {
    groups_ = p_.chunk(chunk);
    sources_.channels = groups_.size() * p_.conv.sources, results_.channels = groups_.size() * p_.results;
  }

  void pack_filters() {
    for (Index g = 0; g < groups_.size(); ++g)
      p_.for_each_tap(groups_.begin + g, [&](const auto* parts, Index tap) {
        for (int k = 0; k < RANK; ++k) {
          float sum = 0;
          for (int part = 0; part < PARTS; ++part)
            if (const float scale = p_.conv.weight_mix[k][part]) sum += scale * parts[part * p_.weight.part];
          filter(g, k)[tap] = splat(sum);
        }
      });
  }

  void load_sources(Index box) {
    box_.move_to(box, {}, {});
    load(p_.source, box_.source, p_.conv.sources, sources_);
    sort_phases<false>(p_.conv.down[3], sources_, PARTS, spare_);
    source_mixer_.spread(sources_, nullptr);
  }

  // Names what to prefetch during the products: where this box's results go, and what the next one reads.
  void expect(Index next, bool gradient) {
    ahead_.clear();
    if (!gradient && !p_.tiling.stream) p_.result.prefetch(box_.result, results_, ahead_);
    if (next == p_.boxes) return;
    box_.locate(next, {}, next_);
    p_.source.prefetch(next_, sources_, ahead_);
    box_.locate_results(next, {}, next_);
    if (gradient) p_.result.prefetch(next_, results_, ahead_);
  }

  void convolve(const Bias& bias) {
    for (const Product& product : box_.products) {
      const Multiplier<LANES> multiply(product.items, product.taps, p_.results);
      for_each_convolution([&](float* source, float* filter, float* result) {
        multiply({source, filter, result, volume(p_.conv.filter()) * LANES, results_.slots}, false, ahead_);
      });
    }
    const Index first = groups_.begin * p_.results;
    result_mixer_.collect(
        results_, [&](Index part, Index c) { return read(bias, part * p_.groups * p_.results + first + c); });
    sort_phases<true>(p_.conv.up[3], results_, PARTS, spare_);
    p_.result.scatter(box_.result, first, results_, p_.tiling.stream);
  }

  // The filters and the bias's sums (+)= this box's gradients, lane by lane.
  void correlate(bool add) {
    const Product& product = box_.products[0];
    if (!add) std::fill_n(sums_, PARTS * results_.channels, Vec{});
    load(p_.result, box_.result, p_.results, results_);
    result_mixer_.spread(results_, sums_);
    const Multiplier<LANES> multiply(product.taps, product.items, p_.results);
    for_each_convolution([&](float* source, float* filter, float* result) {
      multiply({source, result, filter, results_.slots, volume(p_.conv.filter()) * LANES}, add, ahead_);
    });
  }

  // Adds up their lanes, into totals for all groups.
  void add_to_totals(double* filters, double* biases) const {
    const auto total = [](const Vec& v) {
      const float* const lanes = reinterpret_cast<const float*>(&v);
      return std::accumulate(lanes, lanes + LANES, 0.);
    };
    const Index per_group = RANK * p_.group_taps;
    for (Index i = 0; i < groups_.size() * per_group; ++i)
      filters[groups_.begin * per_group + i] += total(filters_[i]);
    for (Index part = 0; part < PARTS; ++part)
      for (Index c = 0; c < results_.channels; ++c)
        biases[(part * p_.groups + groups_.begin) * p_.results + c] +=
            total(sums_[part * results_.channels + c]);
  }

 private:
  Flat planes(Scratch& scratch, Index channels, Index slots) const {
    return {scratch.take<float>(RANK * p_.chunk_groups * channels * slots), slots, 0};
  }
  Vec* filter(Index group, Index k) const { return filters_ + (group * RANK + k) * p_.group_taps; }

  void load(const Rows& rows, const Window& window, Index per_group, const Flat& planes) const {
    std::fill(planes.data, planes.at(PARTS, 0), 0.f);
    rows.gather(window, groups_.begin * per_group, planes);
  }

  template <class F>
  void for_each_convolution(F f) const {
    for (Index g = 0; g < groups_.size(); ++g)
      for (int k = 0; k < RANK; ++k)
        f(sources_.at(k, g * p_.conv.sources), reinterpret_cast<float*>(filter(g, k)),
          results_.at(k, g * p_.results));
  }

  const Pass& p_;
  Box box_;
  const PlaneMixer<PARTS, RANK> source_mixer_, result_mixer_;
  Flat sources_, results_;
  Vec *const filters_, *const sums_, *const spare_;
  Range groups_{};
  Prefetcher ahead_;
  Window next_;
};

// Calls f(workspace, jobs) on each thread.
template <class F>
void in_workspaces(const Pass& p, Index count, F f) {
  in_parallel(p.tiling.threads, count, [&](Jobs& jobs) {
    Scratch scratch;
    if (p.rank == 1) return f(Workspace<1, 1>(p, scratch), jobs);
    p.rank == 4 ? f(Workspace<4, 4>(p, scratch), jobs) : f(Workspace<4, 8>(p, scratch), jobs);
  });
}

inline void convolve(const Pass& p, Bias bias) {
  in_workspaces(p, p.tiling.chunks * p.boxes, [&](auto&& work, Jobs& jobs) {
    for (Index packed = -1; const auto job = jobs.next();) {
      if (packed != *job / p.boxes) work.take_chunk(packed = *job / p.boxes), work.pack_filters();
      work.load_sources(*job % p.boxes);
      if (p.tiling.prefetch) work.expect(*job % p.boxes + 1, false);
      work.convolve(bias);
    }
    finish_streaming();
  });
}

// As in the other forms, each slab of boxes has its own totals, which are added in order.
inline void weight_gradient(const Pass& p, Bias bias) {
  const Tiling& t = p.tiling;
  const Index parts = p.conv.parts(), taps = p.groups * p.rank * p.group_taps;
  const Index per_slab = taps + parts * p.groups * p.results;
  std::vector<double> totals(t.slabs * per_slab);

  in_workspaces(p, t.slabs * t.chunks, [&](auto&& work, Jobs& jobs) {
    while (const auto job = jobs.next()) {
      const Range boxes = Range{0, p.boxes}.piece(*job / t.chunks, t.slabs);
      double* const own = &totals[*job / t.chunks * per_slab];
      work.take_chunk(*job % t.chunks);
      for (Index n = 0; n < boxes.size(); ++n) {
        work.load_sources(boxes.begin + n);
        if (t.prefetch) work.expect(boxes.begin + n + 1, true);
        work.correlate(n % BOXES_PER_SUM > 0);
        if ((n + 1) % BOXES_PER_SUM == 0 || n + 1 == boxes.size()) work.add_to_totals(own, own + taps);
      }
    }
  });

  for (Index i = per_slab; i < Index(totals.size()); ++i) totals[i % per_slab] += totals[i];
  for (Index i = taps; i < per_slab; ++i) write(bias, i - taps, totals[i]);
  for (Index group = 0; group < p.groups; ++group)
    p.for_each_tap(group, [&](auto* to, Index tap) {
      for (Index part = 0; part < parts; ++part) {
        double sum = 0;
        for (Index k = 0; k < p.rank; ++k)
          if (const float scale = p.conv.weight_mix[k][part])
            sum += scale * totals[(group * p.rank + k) * p.group_taps + tap];
        to[part * p.weight.part] = sum;
      }
    });
}

}  // namespace qk::QK_SET::thin
