// Compiled once for each instruction set, which HEADRACE_ISA names.
#include "attention.h"
#include "linear.h"
#include "rowwise.h"
#include "sampling.h"

#define HEADRACE_QUOTE(word) #word
#define HEADRACE_NAME(word) HEADRACE_QUOTE(word)

namespace headrace::isa {

extern const IntegerKernels HEADRACE_INTEGERS;
extern const Kernels HEADRACE_ISA{HEADRACE_NAME(HEADRACE_ISA), HEADRACE_INTEGERS, linear, attention,
                                  add_norm, activate, sample, log_softmax};

}  // namespace headrace::isa
