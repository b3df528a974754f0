// Float weights, rounded to 12 bits as they are packed. For each group of inputs, a panel has a line
// of 32 bfloat16 scales, and then three lines of 16-bit pairs for every eight inputs. The high 12
// bits of those words are the codes of the first six, and their low bits make up the other two.
#include <algorithm>
#include <cmath>

#include "floats.h"

namespace headrace {
namespace {

constexpr int kUnit = 8;
constexpr size_t kUnitBytes = 12 * kPanelColumns;
constexpr size_t kGroupBytes = kScaleLineBytes + kInt12Group / kUnit * kUnitBytes;

constexpr size_t place(int column, int line) { return line * kPanelColumns + column; }

// Rounded up, so that nothing is clipped. A weight that is not finite makes it NaN.
uint16_t scale_of(const float* weights, int count) {
  int32_t peak = 0;
  for (int i = 0; i < count; ++i) peak = std::max(peak, word_at<int32_t>(weights, i) & INT32_MAX);
  if (!std::isfinite(from_bits(peak))) return 0x7fc0;
  const float step = std::max(from_bits(peak) / 2047, 1e-30f);
  return uint16_t((word_at<uint32_t>(&step, 0) + 0xffff) >> 16);
}

void pack_group(const float* weights, int count, int column, char* group) {
  const uint16_t scale = scale_of(weights, count);
  std::memcpy(group + 2 * bf16_place(column), &scale, 2);
  const float inverse = 1 / from_bf16(scale);
  uint16_t codes[kInt12Group];
  for (int i = 0; i < count; ++i) {
    const float whole = weights[i] * inverse + 0x1.8p23f;  // which leaves the code in the low bits
    codes[i] = word_at<uint32_t>(&whole, 0) & 0xfff;
  }
  char* unit = group + kScaleLineBytes;
  for (int pair = 0; pair < count / 2; pair += kUnit / 2, unit += kUnitBytes) {
    const uint32_t last = word_at<uint32_t>(codes, pair + 3);
    for (int line = 0; line < 3; ++line) {
      const uint32_t words =
          word_at<uint32_t>(codes, pair + line) << 4 | (last >> (8 - 4 * line) & 0xf000f);
      std::memcpy(unit + 4 * place(column, line), &words, 4);
    }
  }
}

int code(const char* unit, int column, int input) {
  const auto word = [&](int line) {
    return word_at<int16_t>(unit, 2 * place(column, line) + input % 2);
  };
  if (input < 6) return word(input / 2) >> 4;
  return int16_t((word(0) & 15) << 12 | (word(1) & 15) << 8 | (word(2) & 15) << 4) >> 4;
}

template <class Type>
constexpr Layout layout_of() {
  Layout layout{};
  layout.bits = 8 * sizeof(typename Type::Word);
  layout.panel_bytes = [](int inputs) {
    return divide_up(inputs, kInt12Group) * kScaleLineBytes + divide_up(inputs, kUnit) * kUnitBytes;
  };
  layout.pack = [](const StoredRow* rows, int columns, int inputs, char* panel) {
    for (int first = 0; first < inputs; first += kInt12Group, panel += kGroupBytes) {
      const int count = std::min(kInt12Group, inputs - first), padded = int(round_up(count, kUnit));
      for (int column = 0; column < columns; ++column) {
        float weights[kInt12Group];
        widen<Type>(rows[column].weights + first * sizeof(typename Type::Word), count, weights);
        std::fill(weights + count, weights + padded, 0.0f);
        pack_group(weights, padded, column, panel);
      }
    }
  };
  layout.add_column = [](const char* panel, int column, int inputs, float* row) {
    for (int input = 0; input < inputs; ++input) {
      const char* group = panel + input / kInt12Group * kGroupBytes;
      const char* unit = group + kScaleLineBytes + input % kInt12Group / kUnit * kUnitBytes;
      row[input] += float(code(unit, column, input % kUnit)) *
                    from_bf16(word_at<uint16_t>(group, bf16_place(column)));
    }
  };
  layout.widen = widen<Type>;
  return layout;
}

}  // namespace

const Layout layouts::float32_as_int12 = layout_of<Float32>(),
             layouts::float16_as_int12 = layout_of<Float16>(),
             layouts::bfloat16_as_int12 = layout_of<Bfloat16>();

}  // namespace headrace
