// The kinds of code in grouped.h.
#include "grouped.h"

#include <cmath>

namespace headrace {
namespace {

constexpr Layout layout_of(int bits, int group, float (*level)(int)) {
  Layout layout{};
  layout.bits = bits, layout.group = group, layout.level = level;
  return layout;
}

template <int Bits>
constexpr Layout integers(int group) {
  return layout_of(Bits, group, [](int code) { return float(code - (1 << (Bits - 1))); });
}

// Four bits of exponent and three of mantissa.
float float8_level(int code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float size = exponent ? std::ldexp(8.0f + mantissa, exponent - 10) : mantissa / 512.0f;
  return code & 128 ? -size : size;
}

}  // namespace

const Layout layouts::codes2 = integers<2>(16), layouts::codes3 = integers<3>(16),
             layouts::codes4 = integers<4>(32), layouts::codes5 = integers<5>(32),
             layouts::codes6 = integers<6>(16), layouts::codes8 = integers<8>(32),
             layouts::uneven4 = layout_of(4, 32, [](int code) { return float(kUnevenLevels[code]); }),
             layouts::float4 =
                 layout_of(4, 32, [](int code) { return float(kFloat4Levels[code] - kFloat4Zero); }),
             layouts::float8 = layout_of(8, 32, float8_level);

}  // namespace headrace
