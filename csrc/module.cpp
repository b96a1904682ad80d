// The Python module. It takes addresses and strides, so it needs nothing of PyTorch's and suits every
// version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>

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
    if (__builtin_cpu_supports("avx512f")) sets.emplace_back("avx512", avx512::kernels);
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

// One pass, planned.
struct Call {
  Kernels kernels;
  Convolution conv;
  Tiling tiling;
  bool adjoint;  // the weight's first axis has the source's channels, not the result's

  Tensor image(Address data, const Strides& s, Index channels) const {
    return {floats(data), conv.groups * channels * s[1], channels * s[1], s[1], pixel_strides(s[0], s)};
  }

  Tensor filter(Address data, const Strides& s) const {
    const Index group = (adjoint ? conv.sources : conv.results) * s[0];
    return {floats(data), conv.groups * group, group, s[adjoint], pixel_strides(s[!adjoint], s)};
  }

  template <bool GRADIENT>
  void run(Address source, const Strides& source_strides, Address weight, const Strides& weight_strides,
           Address bias, Index bias_stride, Address result, const Strides& result_strides) const {
    const Index written =
        volume(GRADIENT ? conv.filter() : conv.result_size) * conv.parts() * conv.groups * conv.results;
    advise_huge_pages(floats(GRADIENT ? weight : result), written * sizeof(float));
    (GRADIENT ? kernels.weight_gradient : kernels.convolve)(
        conv, tiling, image(source, source_strides, conv.source_channels()), filter(weight, weight_strides),
        {floats(bias), bias_stride}, image(result, result_strides, conv.results));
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
  py::class_<Tiling>(m, "Tiling").def(py::init<bool, bool, Axes, Index, Index, Index, bool, bool, int>());
  py::class_<Call>(m, "Call")
      .def(py::init<Kernels, Convolution, Tiling, bool>())
      .def("convolve", &Call::run<false>, Unlocked())
      .def("weight_gradient", &Call::run<true>, Unlocked());
  m.def("instruction_sets", &instruction_sets);
  m.def("use_openmp", &use_openmp);
  m.def("take_scratch_peak", &take_scratch_peak);
}
