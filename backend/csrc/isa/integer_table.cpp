// Compiled once for each instruction set that has integer kernels, which HEADRACE_ISA names.
#include "integer_linear.h"
#include "quantize.h"

namespace headrace::isa {

const Format kIntegers[] = {
    {"int8", layouts::int8, multiply_panel<Int8Tiles>, int8_inputs,
     [](int width) { return kInt8InputHeader + divide_up(width, kInt8Group) * kInt8Group / 2; },
     quantize_weights<kInt8Group, 127, int8_scales>},
    {"int4", layouts::int4, multiply_panel<Int4Tiles>, int4_inputs,
     [](int width) { return divide_up(width, kInt4Group) * int(sizeof(Int4Inputs) / sizeof(float)); },
     quantize_weights<kInt4Group, 7, int4_scales, -8>},
};
extern const Formats HEADRACE_ISA{kIntegers, 2};

}  // namespace headrace::isa
