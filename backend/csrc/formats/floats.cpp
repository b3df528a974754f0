// Floats keep their type. A panel has a line of 32 weights for each input, or for each pair of them.
#include <algorithm>

#include "layout.h"

namespace headrace {
namespace {

struct Float32 {
  using Word = float;
  static constexpr int kInputsALine = 1;
  static float widened(float word) { return word; }
  static size_t place(int column, size_t input) { return input * kPanelColumns + column; }
};

struct Float16 : Float32 {
  using Word = uint16_t;
  static float widened(uint16_t half) {
    const uint32_t magnitude = half & 0x7fff;
    const float value = magnitude >= 0x7c00 ? from_bits(magnitude << 13 | 0x7f800000)
                                            : from_bits(magnitude << 13) * 0x1p112f;
    return half & 0x8000 ? -value : value;
  }
};

struct Bfloat16 : Float16 {
  static float widened(uint16_t half) { return from_bf16(half); }
  static size_t place(int column, size_t input) { return input * kPanelColumns + bf16_place(column); }
};

struct Bfloat16Pairs : Bfloat16 {
  static constexpr int kInputsALine = 2;
  static size_t place(int column, size_t input) {
    return (input / 2 * kPanelColumns + column) * 2 + input % 2;
  }
};

template <class Type>
constexpr Layout layout_of() {
  using Word = typename Type::Word;
  Layout layout{};
  layout.bits = 8 * sizeof(Word);
  layout.panel_bytes = [](int inputs) {
    return round_up(inputs, Type::kInputsALine) * kPanelColumns * sizeof(Word);
  };
  layout.pack = [](const StoredRow* rows, int columns, int inputs, char* panel) {
    constexpr int kRun = 128;  // lines written together stay in the first-level cache
    Word* lines = reinterpret_cast<Word*>(panel);
    for (int first = 0; first < inputs; first += kRun) {
      for (int column = 0; column < columns; ++column) {
        const uint8_t* from = rows[column].weights;
        for (int input = first, end = std::min(inputs, first + kRun); input < end; ++input) {
          lines[Type::place(column, input)] = word_at<Word>(from, input);
        }
      }
    }
  };
  layout.add_column = [](const char* panel, int column, int inputs, float* row) {
    for (int input = 0; input < inputs; ++input) {
      row[input] += Type::widened(word_at<Word>(panel, Type::place(column, input)));
    }
  };
  layout.widen = [](const uint8_t* weights, int inputs, float* row) {
    for (int i = 0; i < inputs; ++i) row[i] = Type::widened(word_at<Word>(weights, i));
  };
  return layout;
}

}  // namespace

const Layout layouts::float32 = layout_of<Float32>(), layouts::float16 = layout_of<Float16>(),
             layouts::bfloat16 = layout_of<Bfloat16>(),
             layouts::bfloat16_pairs = layout_of<Bfloat16Pairs>();

}  // namespace headrace
