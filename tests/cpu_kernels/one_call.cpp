// Makes one call of a kernel without Python, so that an emulator can run another CPU's kernels:
//
//   one_call KERNEL FILE [NAME VALUE]...
//
// A NAME is an argument's number, followed for a struct by a dot and the field's name. A VALUE is a
// number, or for an array its offset in FILE and its shape. Whatever isn't named is zero.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <sstream>
#include <string>
#include <tuple>
#include <type_traits>

#include "fields.h"

using namespace toan;

std::map<std::string, std::string> values;
char* memory;

template <class T>
void read(const std::string& name, Array<T>& array) {
  if (!values.count(name)) return;
  std::istringstream text(values[name]);
  Index offset, size;
  text >> offset;
  array.data = reinterpret_cast<T*>(memory + offset);
  for (int axis = 0; text >> size; ++axis) array.shape[axis] = size;
}

template <class T>
void read(const std::string& name, T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    if (values.count(name)) value = static_cast<T>(std::stod(values[name]));
  } else {
    for_fields(value, [&](const char* field_name, auto& field) {
      read(name + "." + field_name, field);
    });
  }
}

template <class... Args>
int call(void (*kernel)(Args...)) {
  std::tuple<Args...> arguments{};
  int number = 0;
  std::apply([&](auto&... each) { (read(std::to_string(number++), each), ...); }, arguments);
  std::apply(kernel, arguments);
  return 0;
}

int main(int count, char** words) {
  const std::string kernel = words[1];
  const int file = open(words[2], O_RDWR);
  const off_t bytes = lseek(file, 0, SEEK_END);
  memory = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  for (int i = 3; i + 1 < count; i += 2) values[words[i]] = words[i + 1];

#define CALL(name, ...) \
  if (kernel == #name) return call(baseline.name);
  TOAN_TYPED_KERNELS(CALL)
  TOAN_FLOAT_KERNELS(CALL)
#define CALL_NEAREST(name, ...) \
  if (kernel == #name) return call(nearest::baseline.name);
  TOAN_NEAREST_KERNELS(CALL_NEAREST)
  return 2;
}
