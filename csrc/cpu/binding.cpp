// The Python module. It reads tensors through their Python attributes, so it doesn't link against
// PyTorch. It holds on to nothing: a struct arrives as a dict, whose tensors live through the call.
#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>
#include <unordered_map>

#include "fields.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef TOAN_HAS_amx
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace py = pybind11;
using namespace toan;

namespace {

const char* dtype_of(float*) { return "float32"; }
const char* dtype_of(BFloat16*) { return "bfloat16"; }
const char* dtype_of(std::int16_t*) { return "int16"; }
const char* dtype_of(std::int32_t*) { return "int32"; }
const char* dtype_of(std::int64_t*) { return "int64"; }
const char* dtype_of(bool*) { return "bool"; }

// A literal as a Python string, made once: new ones took most of a small call's time. The GIL
// guards the table.
py::handle name_of(const char* literal) {
  static std::unordered_map<const char*, PyObject*> names;
  PyObject*& name = names[literal];
  if (!name && !(name = PyUnicode_InternFromString(literal))) throw py::error_already_set();
  return name;
}

py::object get(py::handle source, const char* attribute) {
  return py::getattr(source, name_of(attribute));
}

py::object call(py::handle source, const char* method) {
  PyObject* result = PyObject_CallMethodNoArgs(source.ptr(), name_of(method).ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Borrows a tensor's memory and never converts: a copy would swallow a kernel's output.
template <class T>
void read(py::handle source, Array<T>& array) {
  if (source.is_none()) return;
  // A static's initialiser runs under a lock, and the import could deadlock with it over the GIL.
  static py::handle dtype;
  if (!dtype) dtype = py::getattr(py::module_::import("torch"), dtype_of(array.data)).release();
  const py::tuple shape = get(source, "shape");
  if (!dtype.is(get(source, "dtype")) || !get(source, "is_cpu").cast<bool>() ||
      !call(source, "is_contiguous").cast<bool>() || shape.size() > std::size(array.shape))
    throw py::type_error(std::string("a kernel expected a contiguous CPU tensor of ") +
                         dtype_of(array.data));
  array.data = reinterpret_cast<T*>(call(source, "data_ptr").cast<std::uintptr_t>());
  for (std::size_t i = 0; i < shape.size(); ++i) array.shape[i] = py::cast<Index>(shape[i]);
}

// A struct comes from a dict of exactly its fields. None leaves it as zeros.
template <class T>
void read(py::handle source, T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    value = source.cast<T>();
  } else if (!source.is_none()) {
    std::size_t count = 0;
    for_fields(value, [&](const char* name, auto& field) {
      read(source[name_of(name)], field);
      ++count;
    });
    if (count != py::len(source))
      throw py::type_error("a kernel's struct got a field that fields.h doesn't read");
  }
}

template <class T>
T argument(py::handle source) {
  T value{};
  read(source, value);
  return value;
}

template <class>
using Handle = py::handle;

// A Python function that reads the kernel's arguments, and then runs it without the GIL.
template <class... Args>
py::cpp_function function_of(void (*kernel)(Args...)) {
  return py::cpp_function([kernel](Handle<Args>... sources) {
    [kernel](Args... args) {
      py::gil_scoped_release released;
      kernel(args...);
    }(argument<Args>(sources)...);
  });
}

#define FUNCTION(name, ...) functions[#name] = function_of(kernels.name);

template <class T>
py::dict functions_of(const TypedKernels<T>& kernels) {
  py::dict functions;
  TOAN_TYPED_KERNELS(FUNCTION)
  return functions;
}

py::dict functions_of(const NearestKernels& kernels) {
  py::dict functions;
  TOAN_NEAREST_KERNELS(FUNCTION)
  return functions;
}

py::dict functions_of(const Kernels& kernels, const NearestKernels& nearest) {
  py::dict functions = functions_of<float>(kernels);
  functions.attr("update")(functions_of(nearest));
  TOAN_FLOAT_KERNELS(FUNCTION)
  return functions;
}

[[maybe_unused]] py::dict functions_of(const AmxKernels& kernels) {
  py::dict functions = functions_of<BFloat16>(kernels);
  TOAN_AMX_KERNELS(FUNCTION)
  return functions;
}

py::dict instruction_sets() {
  py::dict sets;
  [[maybe_unused]] auto add = [&](const char* name, py::dict float32, py::dict bfloat16 = {}) {
    sets[name] = py::make_tuple(float32, bfloat16);
  };
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
    // Older compilers' __builtin_cpu_supports doesn't know these bits of leaf 7.
    constexpr unsigned kVnni = 1 << 11, kAmxBfloat16 = 1 << 22, kAmxTile = 1 << 24;  // subleaf 0
    constexpr unsigned kBfloat16 = 1 << 5;                                          // subleaf 1
    unsigned eax, ebx, ecx, edx;
    __cpuid_count(7, 0, eax, ebx, ecx, edx);
    [[maybe_unused]] const bool has_vnni = ecx & kVnni;
    [[maybe_unused]] const bool has_amx = (edx & kAmxBfloat16) && (edx & kAmxTile);
    __cpuid_count(7, 1, eax, ebx, ecx, edx);
    [[maybe_unused]] const bool has_bfloat16 = eax & kBfloat16;

    const NearestKernels* search = &nearest::avx512;
#ifdef TOAN_HAS_avx512_vnni
    if (has_vnni) search = &nearest::avx512_vnni;
#endif
    const py::dict float32 = functions_of(avx512, *search);
#ifdef TOAN_HAS_amx
    constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Linux lends the tiles on request
    if (has_bfloat16 && has_amx && !syscall(SYS_arch_prctl, kRequestPermission, kTileData))
      add("amx", float32, functions_of(amx));
#endif
    // Intel's vdpbf16ps is slower than its float32 FMA, so there avx512 comes before avx512_bf16.
    const bool intel = __builtin_cpu_is("intel");
    if (intel) add("avx512", float32);
#ifdef TOAN_HAS_avx512_bf16
    if (has_bfloat16) add("avx512_bf16", float32, functions_of(avx512_bf16));
#endif
    if (!intel) add("avx512", float32);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    add("avx2", functions_of(avx2, nearest::avx2));
#endif
  add("baseline", functions_of(baseline, nearest::baseline));
  return sets;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("instruction_sets", instruction_sets,
             "The float32 and the bfloat16 kernels of each set that this CPU runs, best first.");
  module.def("prefer_huge_pages", [](std::uintptr_t start, Index bytes) {
    prefer_huge_pages(reinterpret_cast<void*>(start), bytes);
  });
}
