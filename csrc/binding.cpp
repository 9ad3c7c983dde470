// The Python module. It takes NumPy views of tensors, so it doesn't link against PyTorch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>

#include "kernels.h"

namespace py = pybind11;
using namespace toan;

// Borrows an array's memory and never converts: a copy would swallow a kernel's output.
template <class T>
struct py::detail::type_caster<Array<T>> {
  PYBIND11_TYPE_CASTER(Array<T>, const_name("numpy.ndarray | None"));

  bool load(handle source, bool) {
    value = {};
    if (source.is_none()) return true;
    if (!array_t<T, array::c_style>::check_(source)) return false;
    auto view = reinterpret_borrow<array>(source);
    if (view.ndim() > 6) return false;
    value.data = static_cast<T*>(view.mutable_data());
    std::copy_n(view.shape(), view.ndim(), value.shape);
    return true;
  }
};

namespace {

// Binds a struct whose arrays stay alive as long as it does.
template <class Struct, class... Fields>
void def_struct(py::module_& module, const char* name) {
  py::class_<Struct>(module, name)
      .def(py::init([](Fields... fields) { return Struct{fields...}; }), py::keep_alive<1, 2>(),
           py::keep_alive<1, 3>(), py::keep_alive<1, 4>(), py::keep_alive<1, 5>());
}

template <class Result, class... Args>
void def_kernel(py::class_<Kernels>& type, const char* name, Result (*Kernels::*kernel)(Args...)) {
  type.def(
      name, [kernel](const Kernels& kernels, Args... args) { return (kernels.*kernel)(args...); },
      py::call_guard<py::gil_scoped_release>());
}

py::dict instruction_sets() {
  py::dict sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    sets["avx512"] = avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets["avx2"] = avx2;
#endif
  sets["baseline"] = baseline;
  return sets;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  def_struct<Attention, Floats, Floats, Floats, Array<std::int32_t>, bool, float>(module,
                                                                                  "Attention");
  def_struct<Bilinear, Floats, Floats, Floats, Index, Index, Index>(module, "Bilinear");
  def_struct<Conv, Floats, Floats, Index, float, bool>(module, "Conv");

  py::class_<Kernels> kernels(module, "Kernels");
#define KERNEL(name) def_kernel(kernels, #name, &Kernels::name)
  KERNEL(attention_forward);
  KERNEL(attention_backward);
  KERNEL(relation_forward);
  KERNEL(relation_backward);
  KERNEL(group_moments);
  KERNEL(group_moments_backward);
  KERNEL(winograd_weights);
  KERNEL(winograd_weights_backward);
  KERNEL(conv_forward);
  KERNEL(conv_backward);
  KERNEL(stem_moments);
  KERNEL(stem_forward);
  KERNEL(stem_backward);
  KERNEL(channel_moments);
  KERNEL(activate_forward);
  KERNEL(activate_sums);
  KERNEL(activate_backward);
  KERNEL(multiply_adds);

  module.def("instruction_sets", instruction_sets, "The kernels that this CPU runs, best first.");
  module.def("prefer_huge_pages",
             [](py::array array) { prefer_huge_pages(array.mutable_data(), array.nbytes()); });
}
