// The kernels of one instruction set, which TOAN_ISA names, in float32 or with TOAN_BFLOAT16.
// Everything in the headers has internal linkage and calls no standard template, so no code leaks
// from one set into another.
#include "block/activate.h"
#include "tomm.h"
#include "tomm_distance.h"

#ifdef TOAN_AMX
#include "gpbp/direct.h"
#elif !defined(TOAN_BFLOAT16)
#include "block/stem.h"
#include "block/stem_forward.h"
#include "conv/weights.h"
#include "core/peak.h"
#include "gpbp.h"
#include "layout.h"
#include "moments.h"
#endif

namespace toan {

#define FUNCTION(name, ...) name,
#ifdef TOAN_AMX
const AmxKernels TOAN_ISA = {{TOAN_TYPED_KERNELS(FUNCTION)}, TOAN_AMX_KERNELS(FUNCTION)};
#elif defined(TOAN_BFLOAT16)
const TypedKernels<BFloat16> TOAN_ISA = {TOAN_TYPED_KERNELS(FUNCTION)};
#else
const Kernels TOAN_ISA = {{TOAN_TYPED_KERNELS(FUNCTION)}, TOAN_FLOAT_KERNELS(FUNCTION)};
#endif

}  // namespace toan
