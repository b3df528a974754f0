#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace headrace {
namespace {

float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

float from_f16(uint32_t half) {
  const uint32_t magnitude = half & 0x7fff;
  const float value = magnitude >= 0x7c00 ? from_bits(magnitude << 13 | 0x7f800000)
                                          : from_bits(magnitude << 13) * 0x1p112f;
  return half & 0x8000 ? -value : value;
}

}  // namespace

Matrix::Matrix(Processor& processor, const void* weights, WeightType type, int outputs, int inputs,
               const float* bias)
    : type(type), outputs(outputs), inputs(inputs) {
  require(outputs > 0 && inputs > 0, "a matrix must not be empty");
  bias_.resize(panels() * kPanelColumns);
  if (bias) std::copy_n(bias, outputs, bias_.begin());
  std::lock_guard lock(processor.in_use);
  data_ = processor.allocate(panels() * panel_bytes());
  processor.pool.run(panels(), [&](int index, int) {
    type == WeightType::f32 ? pack_panel<float>(weights, index)
                            : pack_panel<uint16_t>(weights, index);
  });
}

int Matrix::place_in_line(int column) const {
  constexpr int kHalf = kPanelColumns / 2;
  return type == WeightType::bf16 ? column % kHalf * 2 + column / kHalf : column;
}

template <class Word>
void Matrix::pack_panel(const void* weights, int index) {
  constexpr int kRun = 128;  // lines written together stay in the first-level cache
  Word* lines = reinterpret_cast<Word*>(data_.get() + index * panel_bytes());
  const int columns = std::min(kPanelColumns, outputs - index * kPanelColumns);
  for (int first = 0; first < inputs; first += kRun) {
    const int end = std::min(inputs, first + kRun);
    for (int column = 0; column < columns; ++column) {
      const size_t output = index * kPanelColumns + column;
      const Word* from = static_cast<const Word*>(weights) + output * inputs;
      Word* to = lines + place_in_line(column);
      for (int input = first; input < end; ++input) to[size_t(input) * kPanelColumns] = from[input];
    }
  }
}

void Matrix::add_output_to(int output, float* row) const {
  const char* lines = panel(output / kPanelColumns);
  size_t at = place_in_line(output % kPanelColumns);
  for (int input = 0; input < inputs; ++input, at += kPanelColumns) {
    if (type == WeightType::f32) {
      row[input] += reinterpret_cast<const float*>(lines)[at];
    } else {
      const uint32_t half = reinterpret_cast<const uint16_t*>(lines)[at];
      row[input] += type == WeightType::bf16 ? from_bits(half << 16) : from_f16(half);
    }
  }
}

}  // namespace headrace
