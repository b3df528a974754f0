// Compiled once for each instruction set that has integer kernels, which HEADRACE_ISA names.
#include "integer_attention.h"
#include "integer_linear.h"
#include "quantize.h"

namespace headrace::isa {
namespace {

template <class Weights, bool Mixes = false>
constexpr Format format(const char* name, const Layout& layout,
                        decltype(Format::quantize) quantize = nullptr) {
  return {name,
          layout,
          IntegerTiles<Weights>::multiply,
          prepare_inputs<Weights, Mixes>,
          Weights::kGroup,
          IntegerTiles<Weights>::kInputFloats,
          quantize,
          Mixes ? mix_groups : nullptr};
}

constexpr auto kToInt8 = quantize_weights<kInt8Group, 127, int8_scales>;
const Format kIntegers[] = {
    format<Int12>("bfloat16_as_int12", layouts::bfloat16_as_int12),
    format<Int12>("float16_as_int12", layouts::float16_as_int12),
    format<Int12>("float32_as_int12", layouts::float32_as_int12),
    format<Int8Pairs>("int8", layouts::int8, kToInt8),
#if defined(HEADRACE_BYTE_PRODUCTS)
    format<Int8Quads, true>("int8_rotated", layouts::uint8_quads, kToInt8),
#else
    format<Int8Pairs, true>("int8_rotated", layouts::uint8_pairs, kToInt8),
#endif
    format<Int4>("int4", layouts::int4, quantize_weights<kInt4Group, 7, int4_scales, -8>),
};
const CacheFormat kCaches[] = {cache_format<IntegerCodes<int16_t>>("int16"),
                               cache_format<IntegerCodes<int8_t>>("int8")};

}  // namespace

extern const Formats HEADRACE_ISA{kIntegers, sizeof kIntegers / sizeof(Format), kCaches, 2};

}  // namespace headrace::isa
