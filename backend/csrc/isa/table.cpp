// Compiled once for each instruction set, which HEADRACE_ISA names.
#include "float_attention.h"
#include "gated_delta.h"
#include "grouped_floats.h"
#include "latent_attention.h"
#include "linear.h"
#include "low_rank.h"
#include "rowwise.h"
#include "sampling.h"

namespace headrace::isa {

const Format kFloats[] = {
    {"float32", layouts::float32, multiply_panel<FloatTiles<Float::f32>>},
    {"float16", layouts::float16, multiply_panel<FloatTiles<Float::f16>>},
    {"bfloat16", layouts::bfloat16, multiply_panel<FloatTiles<Float::bf16>>},
    {"codes2_in_floats", layouts::codes2, multiply_grouped_floats<EvenCodes<2, 16>>},
    {"codes3_in_floats", layouts::codes3, multiply_grouped_floats<EvenCodes<3, 16>>},
    {"codes4_in_floats", layouts::codes4, multiply_grouped_floats<EvenCodes<4, 32>>},
    {"codes5_in_floats", layouts::codes5, multiply_grouped_floats<EvenCodes<5, 32>>},
    {"codes6_in_floats", layouts::codes6, multiply_grouped_floats<EvenCodes<6, 16>>},
    {"codes8_in_floats", layouts::codes8, multiply_grouped_floats<EvenCodes<8, 32>>},
    {"uneven4_in_floats", layouts::uneven4, multiply_grouped_floats<UnevenCodes>},
    {"float4_in_floats", layouts::float4, multiply_grouped_floats<Float4Codes>},
    {"float8_in_floats", layouts::float8, multiply_grouped_floats<Float8Codes>},
};
const CacheFormat kCaches[] = {cache_format<FloatCodes>("float32"),
                               Latents<float>::format("latent_float32"),
                               Latents<uint16_t>::format("latent_float16")};
extern const Kernels HEADRACE_ISA{{kFloats, sizeof kFloats / sizeof(Format), kCaches, 3},
                                  rotate,
                                  add_norm,
                                  activate,
                                  soft_cap,
                                  gated_delta,
                                  sample,
                                  allow_only,
                                  log_softmax,
                                  {shrink<float>, shrink<uint16_t>},
                                  {expand<float>, expand<uint16_t>}};

}  // namespace headrace::isa
