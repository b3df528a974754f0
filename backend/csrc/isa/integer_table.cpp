// Compiled once for each instruction set that has integer kernels, which HEADRACE_ISA names.
#include "grouped_integers.h"
#include "integer_attention.h"
#include "integer_linear.h"

namespace headrace::isa {
namespace {

const Format kIntegers[] = {
    integer_format<Int12>("bfloat16_as_int12", layouts::bfloat16_as_int12),
    integer_format<Int12>("float16_as_int12", layouts::float16_as_int12),
    integer_format<Int12>("float32_as_int12", layouts::float32_as_int12),
    integer_format<Int8Pairs>("int8", layouts::int8),
#if defined(HEADRACE_BYTE_PRODUCTS)
    integer_format<Int8Quads, true>("int8_rotated", layouts::uint8_quads),
#else
    integer_format<Int8Pairs, true>("int8_rotated", layouts::uint8_pairs),
#endif
    integer_format<Int4>("int4", layouts::int4),
    grouped_format<EvenCodes<2, 16>>("codes2", layouts::codes2),
    grouped_format<EvenCodes<3, 16>>("codes3", layouts::codes3),
    grouped_format<EvenCodes<4, 32>>("codes4", layouts::codes4),
    grouped_format<EvenCodes<5, 32>>("codes5", layouts::codes5),
    grouped_format<EvenCodes<6, 16>>("codes6", layouts::codes6),
    grouped_format<EvenCodes<8, 32>, ForWholeBytes>("codes8", layouts::codes8),
    grouped_format<UnevenCodes, ForWholeBytes>("uneven4", layouts::uneven4),
    grouped_format<Float4Codes>("float4", layouts::float4),
};
const CacheFormat kCaches[] = {cache_format<IntegerCodes<int16_t>>("int16"),
                               cache_format<IntegerCodes<int8_t>>("int8")};

}  // namespace

extern const Formats HEADRACE_ISA{kIntegers, sizeof kIntegers / sizeof(Format), kCaches, 2};

}  // namespace headrace::isa
