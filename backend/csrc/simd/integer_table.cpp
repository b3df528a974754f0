// Compiled once for each instruction set that has integer kernels, which HEADRACE_INTEGERS names.
#include "integer_linear.h"
#include "quantize.h"

namespace headrace::isa {

extern const IntegerKernels HEADRACE_INTEGERS{{integer_linear, quantize_inputs}, quantize_weights};

}  // namespace headrace::isa
