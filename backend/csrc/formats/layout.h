// How the weights of a format lie in a panel of 32 output columns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../kernels.h"

namespace headrace {

// One output's weights as a checkpoint has them. They may start at any byte.
struct StoredRow {
  const uint8_t* weights;
  const uint8_t* scales;  // bfloat16, one for each group
};

struct Layout {
  // Inputs that share a scale, to which a stored row is padded. 0 for floats.
  int group;
  int bits;  // of a stored weight
  size_t (*panel_bytes)(int inputs);
  void (*pack)(const StoredRow* rows, int columns, int inputs, char* panel);
  // Adds a column's weights to `row`. An embedding tied to the head so needs no second copy.
  void (*add_column)(const char* panel, int column, int inputs, float* row);
  // For floats, to quantize them: a stored row as float32.
  void (*widen)(const uint8_t* weights, int inputs, float* row);
  // For integers: a stored row from a code for each weight.
  void (*store)(const int8_t* codes, size_t count, uint8_t* weights);
  // For the codes of grouped.h, which have none of the functions above: what one stands for.
  float (*level)(int code);
};

namespace {

template <class Word>
Word word_at(const void* words, size_t index) {
  Word word;
  std::memcpy(&word, static_cast<const char*>(words) + index * sizeof word, sizeof word);
  return word;
}

inline float from_bits(uint32_t bits) { return word_at<float>(&bits, 0); }
inline float from_bf16(uint16_t half) { return from_bits(uint32_t{half} << 16); }

// Columns c and c + 16 share a 32-bit word, so that a shift and a mask widen them.
constexpr int bf16_place(int column) {
  return column % (kPanelColumns / 2) * 2 + column / (kPanelColumns / 2);
}

}  // namespace
}  // namespace headrace
