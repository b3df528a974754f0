// Floats keep their type. A panel has a line of 32 weights for each input, or for each pair of them.
#include "floats.h"

#include <algorithm>

namespace headrace {
namespace {

struct Bfloat16Pairs : Bfloat16 {
  static constexpr int kPaddedTo = kBfloat16Run;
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
    return round_up(inputs, Type::kPaddedTo) * kPanelColumns * sizeof(Word);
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
  layout.widen = widen<Type>;
  return layout;
}

}  // namespace

const Layout layouts::float32 = layout_of<Float32>(), layouts::float16 = layout_of<Float16>(),
             layouts::bfloat16 = layout_of<Bfloat16>(),
             layouts::bfloat16_pairs = layout_of<Bfloat16Pairs>();

}  // namespace headrace
