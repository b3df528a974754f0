#include "matrix.h"

#include <algorithm>
#include <cstring>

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

// A checkpoint's tensors may start at any byte.
template <class Word>
Word word_at(const void* words, size_t index) {
  Word word;
  std::memcpy(&word, static_cast<const char*>(words) + index * sizeof word, sizeof word);
  return word;
}

float widened(WeightType type, const void* weights, size_t at) {
  if (type == WeightType::f32) return word_at<float>(weights, at);
  const uint32_t half = word_at<uint16_t>(weights, at);
  return type == WeightType::f16 ? from_f16(half) : from_bits(half << 16);
}

int place_in_line(WeightType type, int column) {
  constexpr int kHalf = kPanelColumns / 2;
  return type == WeightType::bf16 ? column % kHalf * 2 + column / kHalf : column;
}

// Where a column's float weight for an input lies in its panel, counted in weights.
size_t float_place(WeightType type, int column, size_t input) {
  if (type == WeightType::bf16_pairs) return (input / 2 * kPanelColumns + column) * 2 + input % 2;
  return input * kPanelColumns + place_in_line(type, column);
}

constexpr size_t kScaleLineBytes = 2 * kPanelColumns;

size_t group_bytes(WeightType type) {
  return kScaleLineBytes + kPanelColumns * (type == WeightType::i8 ? kInt8Group : kInt4Group / 2);
}

// Where a column's code for an input of the group lies, from the group's start.
size_t int8_place(int column, int input) {
  return kScaleLineBytes + (input / 2 * kPanelColumns + column) * 2 + input % 2;
}

size_t int4_place(int column, int input) {
  return kScaleLineBytes + (input / 8 * kPanelColumns + column) * 4 + input % 4;
}

size_t panel_bytes_of(const StoredMatrix& stored) {
  if (is_integer(stored.type)) return stored.groups() * group_bytes(stored.type);
  const bool in_pairs = stored.type == WeightType::bf16_pairs;
  return (in_pairs ? size_t(paired(stored.inputs)) * 4 : stored.row_bytes()) * kPanelColumns;
}

}  // namespace

size_t StoredMatrix::row_bytes() const {
  if (is_integer(type)) return groups() * (group_bytes(type) - kScaleLineBytes) / kPanelColumns;
  return size_t(inputs) * (type == WeightType::f32 ? 4 : 2);
}

void quantize(Processor& processor, const StoredMatrix& floats, WeightType type, uint8_t* codes,
              uint16_t* scales) {
  const StoredMatrix result{type, floats.outputs, floats.inputs, codes, scales};
  const size_t groups = result.groups(), padded = groups * group_size(type);
  std::lock_guard lock(processor.in_use);
  processor.reserve_scratch(2 * padded);
  processor.pool.run(floats.outputs, [&](size_t output, int thread) {
    float* row = processor.scratch(thread);
    for (int i = 0; i < floats.inputs; ++i) {
      row[i] = widened(floats.type, floats.weights, output * floats.inputs + i);
    }
    std::fill(row + floats.inputs, row + padded, 0.0f);
    uint8_t* to = codes + output * result.row_bytes();
    auto* whole = reinterpret_cast<int8_t*>(type == WeightType::i8 ? (void*)to : row + padded);
    processor.kernels.integers.quantize_weights(type, row, int(groups), whole,
                                                scales + output * groups);
    for (size_t i = 0; type == WeightType::i4 && i < padded; i += 2) {
      to[i / 2] = (whole[i] + 8) | (whole[i + 1] + 8) << 4;
    }
  });
}

Matrix::Matrix(Processor& processor, const StoredMatrix& stored, const float* bias)
    : type(stored.type),
      outputs(stored.outputs),
      inputs(stored.inputs),
      panel_bytes(panel_bytes_of(stored)) {
  bias_.resize(panels() * kPanelColumns);
  if (bias) std::copy_n(bias, outputs, bias_.begin());
  std::lock_guard lock(processor.in_use);
  data_ = processor.allocate(panels() * panel_bytes);
  processor.pool.run(panels(), [&](int index, int) {
    if (is_integer(type)) return pack_integers(stored, index);
    type == WeightType::f32 ? pack_floats<float>(stored, index)
                            : pack_floats<uint16_t>(stored, index);
  });
}

template <class Word>
void Matrix::pack_floats(const StoredMatrix& stored, int index) {
  constexpr int kRun = 128;  // lines written together stay in the first-level cache
  Word* lines = reinterpret_cast<Word*>(data_.get() + index * panel_bytes);
  const int columns = std::min(kPanelColumns, outputs - index * kPanelColumns);
  for (int first = 0; first < inputs; first += kRun) {
    const int end = std::min(inputs, first + kRun);
    for (int column = 0; column < columns; ++column) {
      const size_t output = index * kPanelColumns + column;
      const char* from = static_cast<const char*>(stored.weights) + output * inputs * sizeof(Word);
      for (int input = first; input < end; ++input) {
        lines[float_place(type, column, input)] = word_at<Word>(from, input);
      }
    }
  }
}

void Matrix::pack_integers(const StoredMatrix& stored, int index) {
  const int columns = std::min(kPanelColumns, outputs - index * kPanelColumns);
  for (int column = 0; column < columns; ++column) {
    const size_t output = index * kPanelColumns + column;
    const auto* from = static_cast<const uint8_t*>(stored.weights) + output * stored.row_bytes();
    for (int group = 0; group < stored.groups(); ++group) {
      char* to = data_.get() + index * panel_bytes + group * group_bytes(type);
      reinterpret_cast<uint16_t*>(to)[place_in_line(WeightType::bf16, column)] =
          word_at<uint16_t>(stored.scales, output * stored.groups() + group);
      if (type == WeightType::i8) {
        for (int i = 0; i < kInt8Group; i += 2, from += 2) {
          std::memcpy(to + int8_place(column, i), from, 2);
        }
        continue;
      }
      for (int i = 0; i < kInt4Group; i += 8, from += 4) {
        const auto code = [&](int at) { return from[at / 2] >> (at % 2 * 4) & 15; };
        for (int j = 0; j < 4; ++j) to[int4_place(column, i + j)] = char(code(j) | code(j + 4) << 4);
      }
    }
  }
}

void Matrix::add_output_to(int output, float* row) const {
  const char* lines = panel(output / kPanelColumns);
  const int column = output % kPanelColumns, size = group_size(type);
  if (!is_integer(type)) {
    for (int input = 0; input < inputs; ++input) {
      row[input] += widened(type, lines, float_place(type, column, input));
    }
    return;
  }
  for (int first = 0; first < inputs; first += size, lines += group_bytes(type)) {
    const float scale = widened(WeightType::bf16, lines, place_in_line(WeightType::bf16, column));
    for (int i = 0; i < std::min(size, inputs - first); ++i) {
      const int code = type == WeightType::i8
                           ? int8_t(lines[int8_place(column, i)])
                           : (uint8_t(lines[int4_place(column, i)]) >> (i & 4) & 15) - 8;
      row[first + i] += float(code) * scale;
    }
  }
}

}  // namespace headrace
