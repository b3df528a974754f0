// The types of float that a checkpoint may have, and where a weight of each lies in a panel.
#pragma once

#include "layout.h"

namespace headrace {
namespace {

struct Float32 {
  using Word = float;
  static constexpr int kPaddedTo = 1;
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

template <class Type>
void widen(const uint8_t* weights, int inputs, float* row) {
  for (int i = 0; i < inputs; ++i) row[i] = Type::widened(word_at<typename Type::Word>(weights, i));
}

}  // namespace
}  // namespace headrace
