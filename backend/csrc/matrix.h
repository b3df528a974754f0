// A weight matrix in the checkpoint's own type, packed for the matrix product.
//
// A panel holds 32 output columns as one line of 32 weights for each input. In bfloat16, columns
// c and c + 16 share a 32-bit word, so that a shift and a mask widen them to float.
#pragma once

#include <memory>
#include <vector>

#include "processor.h"

namespace headrace {

class Matrix {
 public:
  // `weights` is [outputs][inputs]; `bias` may be null.
  Matrix(Processor& processor, const void* weights, WeightType type, int outputs, int inputs,
         const float* bias);

  int panels() const { return divide_up(outputs, kPanelColumns); }
  const char* panel(int index) const { return data_.get() + index * panel_bytes(); }
  const float* panel_bias(int index) const { return bias_.data() + index * kPanelColumns; }

  // Adds one output's weights to `row`. An embedding tied to the head so needs no second copy.
  void add_output_to(int output, float* row) const;

  const WeightType type;
  const int outputs, inputs;

 private:
  size_t panel_bytes() const {
    return size_t(inputs) * kPanelColumns * (type == WeightType::f32 ? 4 : 2);
  }
  int place_in_line(int column) const;
  template <class Word>
  void pack_panel(const void* weights, int index);

  std::shared_ptr<char> data_;
  std::vector<float> bias_;
};

}  // namespace headrace
