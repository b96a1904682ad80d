// The Python module. It takes addresses and strides, so it needs nothing of PyTorch's and suits every
// version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <tuple>

#include "memory.h"
#include "problem.h"
#include "threads.h"

namespace py = pybind11;

namespace qk {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

namespace {

// The sets that this processor runs, widest first.
std::vector<std::pair<std::string, Kernels>> instruction_sets() {
  std::vector<std::pair<std::string, Kernels>> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
      sets.emplace_back("avx512", avx512::kernels);
    sets.emplace_back("avx2", avx2::kernels);
  }
#endif
  sets.emplace_back("baseline", baseline::kernels);
  return sets;
}

using Address = std::uintptr_t;
using Strides = std::vector<Index>;  // as PyTorch gives them: two leading axes, then up to three spatial

float* floats(Address address) { return reinterpret_cast<float*>(address); }

Axes pixel_strides(Index first, const Strides& strides) {
  Axes pixel{first, 0, 0, 0};
  std::copy_backward(strides.begin() + 2, strides.end(), pixel.end());
  return pixel;
}

using Image = std::tuple<Address, Strides, bool /* packed */, const Tail*>;

Tail make_tail(float slope, float gain, std::uint32_t threshold, Axes pool, Address table, Index table_rows,
               Address keys, Address values, Address signs, Address statistics) {
  return {slope,
          gain,
          threshold,
          pool,
          floats(table),
          table_rows,
          reinterpret_cast<std::uint32_t*>(keys),
          floats(values),
          reinterpret_cast<std::uint16_t*>(signs),
          floats(statistics)};
}

Tiling make_tiling(int form, bool aligned, bool trim, Axes box, Index chunks, Index splits, Index slabs,
                   bool stream, bool prefetch, int threads) {
  return {Form(form), aligned, trim, box, chunks, splits, slabs, stream, prefetch, threads};
}

// One pass, planned.
struct Call {
  Kernels kernels;
  Convolution conv;
  Tiling tiling;
  bool adjoint;   // the weight's first axis has the source's channels, not the result's
  bool bfloat16;  // of every tensor

  Index element_bytes() const { return bfloat16 ? 2 : 4; }

  Tensor image(const Image& image, Index channels) const {
    const auto& [data, s, packed, tail] = image;
    const Axes pixel = s.size() == 2 ? Axes{0, 0, 0, s[0]} : pixel_strides(s[0], s);  // as lowering.py has it
    return {floats(data), bfloat16, conv.groups * channels * s[1], channels * s[1], s[1], pixel,
            packed,       tail};
  }

  Tensor filter(Address data, const Strides& s) const {
    const Index group = (adjoint ? conv.sources : conv.results) * s[0];
    return {floats(data), bfloat16, conv.groups * group, group, s[adjoint], pixel_strides(s[!adjoint], s)};
  }

  // A result that is about to be written. A slice of channels ends before its last sample does.
  Tensor fresh(const Image& result) const {
    const Tensor t = image(result, conv.results);
    const Index dense = channels() * dense_pitch(conv.result_size)[0];
    const Index sample = t.packed ? t.pixel[0] : t.pixel[0] ? std::min(t.pixel[0], dense) : dense;
    if (t.data)
      advise_huge_pages(t.data, ((conv.result_size[0] - 1) * t.pixel[0] + sample) * element_bytes());
    return t;
  }

  Index channels() const { return conv.parts() * conv.groups * conv.results; }

  void convolve(const Image& source, Address weight, const Strides& weight_strides, Address bias,
                Index bias_stride, const Image& result) const {
    const Tensor to = fresh(result);
    if (to.tail && to.tail->values) {
      const Index vectors = conv.groups * ceil_div(conv.parts() * conv.results, kernels.lanes);
      advise_huge_pages(to.tail->values, volume(conv.result_size) * vectors * kernels.lanes * sizeof(float));
    }
    kernels.convolve(conv, tiling, image(source, conv.source_channels()), filter(weight, weight_strides),
                     {floats(bias), bfloat16, bias_stride}, to);
  }

  void weight_gradient(const Image& source, Address weight, const Strides& weight_strides, Address bias,
                       Index bias_stride, const Image& result) const {
    advise_huge_pages(floats(weight), volume(conv.filter()) * channels() * element_bytes());
    kernels.weight_gradient(conv, tiling, image(source, conv.source_channels()),
                            filter(weight, weight_strides), {floats(bias), bfloat16, bias_stride},
                            image(result, conv.results));
  }

  void finish(const Image& result) const { kernels.finish(conv, tiling, fresh(result)); }

  void pack(const Image& from, const Image& to) const {
    kernels.pack(conv, tiling, image(from, conv.results), fresh(to));
  }

  void gradient_sums(const Image& gradient) const {
    kernels.gradient_sums(conv, tiling, image(gradient, conv.results));
  }
};

}  // namespace
}  // namespace qk

PYBIND11_MODULE(_qkernels_cpu, m) {
  using namespace qk;
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  py::class_<Kernels>(m, "Kernels").def_readonly("lanes", &Kernels::lanes);
  py::class_<Convolution>(m, "Convolution")
      .def(py::init<Mix, Mix, Mix, Index, Index, Index, bool, Axes, Axes, Axes, Axes, Axes, Axes, Axes>());
  py::class_<Tiling>(m, "Tiling").def(py::init(&make_tiling));
  py::class_<Tail>(m, "Tail").def(py::init(&make_tail));
  py::class_<Call>(m, "Call")
      .def(py::init<Kernels, Convolution, Tiling, bool, bool>())
      .def("convolve", &Call::convolve, Unlocked())
      .def("weight_gradient", &Call::weight_gradient, Unlocked())
      .def("finish", &Call::finish, Unlocked())
      .def("pack", &Call::pack, Unlocked())
      .def("gradient_sums", &Call::gradient_sums, Unlocked());
  m.def("instruction_sets", &instruction_sets);
  m.def("use_openmp", &use_openmp);
  m.def("take_scratch_peak", &take_scratch_peak);
}
