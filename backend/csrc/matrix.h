// A weight matrix, packed for the matrix product in panels of 32 output columns.
//
// Floats: a line of 32 weights for each input. In bfloat16, columns c and c + 16 share a 32-bit
// word, so that a shift and a mask widen them. In bfloat16 pairs, a line has two inputs for each
// column instead.
// Integers: for each group of inputs, a line of 32 such bfloat16 scales and then the codes. An int8
// line has two inputs for each column. An int4 line has eight: four in the low halves of four bytes,
// and the next four in the high halves.
#pragma once

#include <memory>
#include <vector>

#include "processor.h"

namespace headrace {

// [outputs][inputs] weights as a checkpoint has them. Integer rows are padded to whole groups, and
// int4 has two codes in a byte, each plus 8, the first in the low half.
struct StoredMatrix {
  WeightType type;
  int outputs, inputs;
  const void* weights;
  const void* scales;  // [outputs][groups] in bfloat16, for integers

  int groups() const { return divide_up(inputs, group_size(type)); }
  size_t row_bytes() const;
};

// Rounds float weights to `type`, writing what a StoredMatrix of that type points to.
void quantize(Processor& processor, const StoredMatrix& floats, WeightType type, uint8_t* codes,
              uint16_t* scales);

class Matrix {
 public:
  // `bias` may be null.
  Matrix(Processor& processor, const StoredMatrix& stored, const float* bias);

  int panels() const { return divide_up(outputs, kPanelColumns); }
  const char* panel(int index) const { return data_.get() + index * panel_bytes; }
  const float* panel_bias(int index) const { return bias_.data() + index * kPanelColumns; }

  // Adds one output's weights to `row`. An embedding tied to the head so needs no second copy.
  void add_output_to(int output, float* row) const;

  const WeightType type;
  const int outputs, inputs;
  const size_t panel_bytes;

 private:
  template <class Word>
  void pack_floats(const StoredMatrix& stored, int index);
  void pack_integers(const StoredMatrix& stored, int index);

  std::shared_ptr<char> data_;
  std::vector<float> bias_;
};

}  // namespace headrace
