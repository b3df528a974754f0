// Compiled once for each instruction set, which HEADRACE_ISA names.
#include "float_attention.h"
#include "linear.h"
#include "rowwise.h"
#include "sampling.h"

namespace headrace::isa {

const Format kFloats[] = {
    {"float32", layouts::float32, multiply_panel<FloatTiles<Float::f32>>},
    {"float16", layouts::float16, multiply_panel<FloatTiles<Float::f16>>},
    {"bfloat16", layouts::bfloat16, multiply_panel<FloatTiles<Float::bf16>>},
};
const CacheFormat kCache = cache_format<FloatCodes>("float32");
extern const Kernels HEADRACE_ISA{
    {kFloats, 3, &kCache, 1}, rotate, add_norm, activate, sample, allow_only, log_softmax};

}  // namespace headrace::isa
