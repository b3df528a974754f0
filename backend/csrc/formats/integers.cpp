// For each group of inputs, a panel has a line of 32 bfloat16 scales, and then the codes.
#include "layout.h"

namespace headrace {
namespace {

// A line has so many inputs for each column. A code is stored plus one zero, and packed plus another.
template <int Inputs, int StoredZero, int PackedZero>
struct Int8 {
  static constexpr int kGroup = kInt8Group, kBits = 8;
  static size_t place(int column, int input) {
    return (input / Inputs * kPanelColumns + column) * Inputs + input % Inputs;
  }
  static void pack(const uint8_t* from, int column, char* codes) {
    for (int i = 0; i < kGroup; ++i) codes[place(column, i)] = char(from[i] - StoredZero + PackedZero);
  }
  static int code(const char* codes, int column, int input) {
    return int8_t(codes[place(column, input)] - PackedZero);
  }
  static void store(const int8_t* codes, size_t count, uint8_t* weights) {
    for (size_t i = 0; i < count; ++i) weights[i] = uint8_t(codes[i] + StoredZero);
  }
};

// A line has eight: four in the low halves of four bytes, and the next four in the high halves.
// Stored, two codes share a byte, each plus 8, the first in the low half.
struct Int4 {
  static constexpr int kGroup = kInt4Group, kBits = 4;
  static size_t place(int column, int input) {
    return (input / 8 * kPanelColumns + column) * 4 + input % 4;
  }
  static void pack(const uint8_t* from, int column, char* codes) {
    const auto stored = [&](int at) { return from[at / 2] >> (at % 2 * 4) & 15; };
    for (int i = 0; i < kGroup; i += 8) {
      for (int j = i; j < i + 4; ++j) codes[place(column, j)] = char(stored(j) | stored(j + 4) << 4);
    }
  }
  static int code(const char* codes, int column, int input) {
    return (uint8_t(codes[place(column, input)]) >> (input & 4) & 15) - 8;
  }
  static void store(const int8_t* codes, size_t count, uint8_t* weights) {
    for (size_t i = 0; i < count; i += 2) weights[i / 2] = (codes[i] + 8) | (codes[i + 1] + 8) << 4;
  }
};

template <class Type>
constexpr Layout layout_of() {
  constexpr size_t kStoredBytes = Type::kGroup * Type::kBits / 8;
  constexpr size_t kGroupBytes = kScaleLineBytes + kPanelColumns * kStoredBytes;
  Layout layout{};
  layout.group = Type::kGroup, layout.bits = Type::kBits, layout.store = Type::store;
  layout.panel_bytes = [](int inputs) { return divide_up(inputs, Type::kGroup) * kGroupBytes; };
  layout.pack = [](const StoredRow* rows, int columns, int inputs, char* panel) {
    for (int column = 0; column < columns; ++column) {
      for (int group = 0; group < divide_up(inputs, Type::kGroup); ++group) {
        char* to = panel + group * kGroupBytes;
        std::memcpy(to + 2 * bf16_place(column), rows[column].scales + 2 * group, 2);
        Type::pack(rows[column].weights + group * kStoredBytes, column, to + kScaleLineBytes);
      }
    }
  };
  layout.add_column = [](const char* panel, int column, int inputs, float* row) {
    for (int input = 0; input < inputs; ++input) {
      const char* group = panel + input / Type::kGroup * kGroupBytes;
      const int code = Type::code(group + kScaleLineBytes, column, input % Type::kGroup);
      row[input] += float(code) * from_bf16(word_at<uint16_t>(group, bf16_place(column)));
    }
  };
  return layout;
}

}  // namespace

const Layout layouts::int8 = layout_of<Int8<2, 0, 0>>(),
             layouts::uint8_pairs = layout_of<Int8<2, 128, 0>>(),
             layouts::uint8_quads = layout_of<Int8<4, 128, kByteZero>>(),
             layouts::int4 = layout_of<Int4>();

}  // namespace headrace
