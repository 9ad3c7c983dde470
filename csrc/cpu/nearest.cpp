// The kernels of `nearest` for the instruction set that TOAN_ISA names. They are compiled apart
// from kernels.cpp because they have a set of their own, AVX-512 with VNNI.
#include "nearest/dense_gradient.h"
#include "nearest/gradient.h"
#include "nearest/search.h"

namespace toan::nearest {

#define FUNCTION(name, ...) name,
const NearestKernels TOAN_ISA = {TOAN_NEAREST_KERNELS(FUNCTION)};

}  // namespace toan::nearest
