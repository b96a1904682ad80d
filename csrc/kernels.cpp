// The passes, as loops over boxes and chunks. This file is compiled once for each instruction set,
// into the namespace QK_SET.
#include "thin.h"
#include "threads.h"
#include "workspace.h"

namespace qk::QK_SET {
namespace {

// Each thread packs the weights that it needs. Reading another core's packed copy took longer than that.
template <int PARTS>
void convolve(const Pass<PARTS>& p, Bias bias) {
  const Tiling& t = p.tiling;
  const Index groups = p.conv.groups, per_split = p.boxes * groups;
  std::vector<Vec> biases(groups * p.vectors);
  if (bias.data) p.for_each_channel([&](Index v, Index lane, Index i) { biases[v][lane] = read(bias, i); });

  const Pointwise& tail = p.result.pointwise();
  Statistics moments(tail, p.boxes);

  in_parallel(t.threads, t.splits * per_split, [&](Jobs& jobs) {
    Scratch scratch;
    std::optional<Epilogue<PARTS>> epilogue;
    if (tail.exists()) epilogue.emplace(p.result, t, moments, scratch);
    Workspace<PARTS> work(p, scratch, false, epilogue ? &*epilogue : nullptr);
    const FilterPacker<PARTS> packer(p, scratch);
    // If a thread can expect only one box, each chunk's weights take the last one's place in the cache.
    const bool keep = p.boxes > 1 && t.splits * per_split > t.threads;
    const Planes filters = filter_planes(scratch, keep ? groups * p.split_vectors : p.chunk_vectors, p.sheets,
                                         p.points, p.filter_items);
    std::vector<Index> packed_split(groups, -1);

    while (const auto job = jobs.next()) {
      const Index split = *job / per_split, box = *job % per_split / groups, group = *job % groups;
      const Range chunks = p.split(split), vectors = p.vectors_of(chunks);
      work.move_to(box, group);
      if (t.prefetch && !t.stream) work.expect_results(vectors);
      if (t.prefetch) work.expect_sources((*job + 1) % per_split / groups, (group + 1) % groups);
      work.load_sources();
      for (Index i = chunks.begin; i < chunks.end; ++i) {
        const Range chunk = p.chunk(i);
        const Planes filter = filters.from(keep ? group * p.split_vectors + chunk.begin - vectors.begin : 0);
        if (!keep || packed_split[group] != split) packer.pack(group, chunk, filter);
        work.convolve(chunk, filter);
        work.store_results(chunk, &biases[group * p.vectors + chunk.begin]);
      }
      packed_split[group] = split;
    }
    finish_streaming();
  });
  moments.write([count = double(volume(p.conv.result_size))](double sum, double squares) {
    const double mean = sum / count, variance = squares / count - mean * mean;
    return std::pair(mean, variance < 0 ? 0 : variance);
  });
}

// totals (+)= sums, transformed back to taps.
template <int PARTS>
void add_to_totals(const Pass<PARTS>& p, Index vectors, const Planes& sums, const Planes& totals, bool add) {
  for (Index v = 0; v < vectors; ++v)
    for (Index s = 0; s < p.sheets; ++s) {
      Vec *const total = totals.at(v, s), *const sum = sums.at(v, s);
      const auto put = [&](Index slot, Vec value) { total[slot] = add ? total[slot] + value : value; };
      if (!p.transformed) {
        for (Index item = 0; item < p.filter_items; ++item) put(item, sum[item]);
        continue;
      }
      winograd::with_transforms(p.conv, [&](auto t) {
        using T = decltype(t);
        constexpr int AREA = T::TAPS * T::TAPS;
        for (Index item = 0; item < p.filter_items; ++item) {
          Vec taps[AREA];
          winograd::transform<typename T::FilterGradient>(points_of(sums, v, s, item), {taps, T::TAPS, 1});
          unroll<AREA>([&](auto tap) QK_LAMBDA { put(AREA * item + tap, taps[tap]); });
        }
      });
    }
}

// Each slab of boxes has its own totals, and they are added in order, so the result does not depend on
// which thread ran what.
template <int PARTS>
void weight_gradient(const Pass<PARTS>& p, Bias bias) {
  const Tiling& t = p.tiling;
  const Index groups = p.conv.groups, all_vectors = groups * p.vectors;
  // A lone slab that is summed in one go writes each chunk straight from the cache.
  const bool at_once = t.slabs == 1 && p.boxes <= BOXES_PER_SUM;
  Scratch shared;
  const Planes totals =
      filter_planes(shared, at_once ? 0 : t.slabs * all_vectors, p.sheets, 1, p.filter_slots);
  std::vector<std::array<double, LANES>> bias_totals(t.slabs * all_vectors);

  in_parallel(t.threads, t.slabs * groups * t.splits, [&](Jobs& jobs) {
    Scratch scratch;
    Workspace<PARTS> work(p, scratch, true);
    // With one box in a slab, a chunk's sums are finished at once, and the next chunk takes their place.
    const bool keep = p.boxes > t.slabs;
    const Planes all_sums =
        filter_planes(scratch, keep ? p.split_vectors : p.chunk_vectors, p.sheets, p.points, p.filter_items);
    const Planes own_totals =
        filter_planes(scratch, at_once ? p.chunk_vectors : 0, p.sheets, 1, p.filter_slots);
    Vec* const bias_sums = scratch.take<Vec>(p.chunk_vectors);

    while (const auto job = jobs.next()) {
      const Index slab = *job / t.splits / groups, group = *job / t.splits % groups;
      const Range chunks = p.split(*job % t.splits), vectors = p.vectors_of(chunks);
      const Range boxes = Range{0, p.boxes}.piece(slab, t.slabs);
      for (Index n = 0; n < boxes.size(); ++n) {
        work.move_to(boxes.begin + n, group);
        if (t.prefetch) work.expect_results(vectors);
        if (t.prefetch && n + 1 < boxes.size()) work.expect_sources(boxes.begin + n + 1, group);
        work.load_sources();
        for (Index i = chunks.begin; i < chunks.end; ++i) {
          const Range chunk = p.chunk(i);
          const Index v = slab * all_vectors + group * p.vectors + chunk.begin;
          std::fill_n(bias_sums, chunk.size(), Vec{});
          work.load_results(chunk, bias_sums);
          for (Index j = 0; j < chunk.size(); ++j)
            for (int lane = 0; lane < LANES; ++lane) bias_totals[v + j][lane] += bias_sums[j][lane];

          const Planes sums = all_sums.from(keep ? chunk.begin - vectors.begin : 0);
          work.correlate(chunk, sums, n % BOXES_PER_SUM > 0);
          if ((n + 1) % BOXES_PER_SUM && n + 1 < boxes.size()) continue;
          add_to_totals(p, chunk.size(), sums, at_once ? own_totals : totals.from(v), n >= BOXES_PER_SUM);
          if (at_once) p.weight.scatter(p.filter, group, chunk, own_totals);
        }
      }
    }
  });

  if (!at_once)
    in_parallel(t.threads, groups * t.chunks, [&](Jobs& jobs) {
      while (const auto job = jobs.next()) {
        const Index group = *job / t.chunks;
        const Range chunk = p.chunk(*job % t.chunks);
        const Planes first = totals.from(group * p.vectors + chunk.begin);
        for (Index slab = 1; slab < t.slabs; ++slab)
          for (Index v = 0; v < chunk.size(); ++v)
            for (Index s = 0; s < p.sheets; ++s) {
              Vec *const total = first.at(v, s), *const more = first.at(slab * all_vectors + v, s);
              for (Index slot = 0; slot < p.filter_slots; ++slot) total[slot] += more[slot];
            }
        p.weight.scatter(p.filter, group, chunk, first);
      }
    });

  if (bias.data)
    p.for_each_channel([&](Index v, Index lane, Index i) {
      double total = 0;
      for (Index slab = 0; slab < t.slabs; ++slab) total += bias_totals[slab * all_vectors + v][lane];
      write(bias, i, total);
    });
}

template <auto THIN, auto REAL, auto QUATERNION>
void by_layout(const Convolution& c, const Tiling& t, Tensor source, Tensor weight, Bias bias,
               Tensor result) {
  if (t.is(Form::thin)) return THIN({c, t, source, weight, result}, bias);
  if (c.parts() == 1) return REAL({c, t, source, weight, result}, bias);
  QUATERNION({c, t, source, weight, result}, bias);
}

// Calls f(epilogue, group, vectors) for a few vectors of each box of results.
template <class F>
void without_convolving(const Convolution& c, const Tiling& t, Tensor tensor, F f) {
  const auto run = [&](auto parts) {
    constexpr int PARTS = decltype(parts)::value;
    const Operand<PARTS> result(tensor, c.result_size, c.groups, c.results);
    const Index boxes = Box::count(c, t), batches = ceil_div(result.vectors(), PARTS),
                per_box = c.groups * batches;
    const Box box(c, t, LANES, false);
    Statistics sums(result.pointwise(), boxes);
    in_parallel(t.threads, boxes * per_box, [&](Jobs& jobs) {
      Scratch scratch;
      Epilogue<PARTS> epilogue(result, t, sums, scratch);
      Window window;
      for (Index placed = -1; const auto job = jobs.next();) {
        if (placed != *job / per_box) {
          box.locate_results(placed = *job / per_box, result.strides(), window);
          epilogue.move_to(placed, window);
        }
        const Index first = *job % batches * PARTS;
        f(epilogue, *job % per_box / batches, Range{first, std::min(first + PARTS, result.vectors())});
      }
      finish_streaming();
    });
    sums.write([](double first, double second) { return std::pair(first, second); });
  };
  c.parts() == 1 ? run(std::integral_constant<int, 1>{}) : run(std::integral_constant<int, 4>{});
}

void finish(const Convolution& c, const Tiling& t, Tensor result) {
  without_convolving(c, t, result, [](auto& epilogue, Index group, Range v) { epilogue.finish(group, v); });
}

void pack(const Convolution& c, const Tiling& t, Tensor from, Tensor to) {
  without_convolving(c, t, to, [&](auto& epilogue, Index group, Range v) { epilogue.copy(from, group, v); });
}

void gradient_sums(const Convolution& c, const Tiling& t, Tensor gradient) {
  without_convolving(c, t, gradient,
                     [](auto& epilogue, Index group, Range v) { epilogue.sum_gradient(group, v); });
}

}  // namespace

extern const Kernels kernels{LANES,
                             by_layout<thin::convolve, &convolve<1>, &convolve<4>>,
                             by_layout<thin::weight_gradient, &weight_gradient<1>, &weight_gradient<4>>,
                             finish,
                             pack,
                             gradient_sums};

}  // namespace qk::QK_SET
