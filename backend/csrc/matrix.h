// A weight matrix, packed for the matrix product in panels of 32 output columns.
#pragma once

#include <memory>
#include <vector>

#include "formats/layout.h"
#include "processor.h"

namespace headrace {

// [outputs][inputs] weights as a checkpoint has them.
struct StoredMatrix {
  const Format& format;
  int outputs, inputs;
  const uint8_t* weights;
  const uint8_t* scales;  // [outputs][groups] in bfloat16

  int groups() const { return format.layout.group ? divide_up(inputs, format.layout.group) : 0; }
  size_t padded_inputs() const { return groups() ? size_t(groups()) * format.layout.group : inputs; }
  size_t row_bytes() const { return padded_inputs() * format.layout.bits / 8; }
  StoredRow row(size_t output) const {
    return {weights + output * row_bytes(), scales + output * groups() * 2};
  }
};

// Rounds float weights to `format`, writing what a StoredMatrix of that format points to.
void quantize(Processor& processor, const StoredMatrix& floats, const Format& format, uint8_t* codes,
              uint16_t* scales);

class Matrix {
 public:
  // `bias` may be null.
  Matrix(Processor& processor, const StoredMatrix& stored, const float* bias);
  virtual ~Matrix() = default;

  // If there is one, the product takes the inputs in this order, and a zero for each -1.
  const std::vector<int>& order() const { return order_; }
  int depth() const { return order_.empty() ? inputs : int(order_.size()); }
  int panels() const { return divide_up(outputs, kPanelColumns); }

  char* panel(int index) const { return data_.get() + index * panel_bytes_; }

  // Computes one panel's 32 columns into `y`, and meanwhile fetches the `next` panel.
  void multiply(int index, const char* next, const float* x, size_t x_stride, int rows, float* y,
                size_t y_stride, Prefetches* prefetches) const {
    format.multiply({x, x_stride, rows, depth(), panel(index), panel_bytes_, next,
                     bias_.data() + index * kPanelColumns, y, y_stride, scaling_, prefetches});
  }

  virtual void add_output_to(int output, float* row) const;

  const Format& format;
  const int outputs, inputs;

 protected:
  // Its panels are all zeros.
  Matrix(Processor& processor, const Format& format, int outputs, int inputs, size_t panel_bytes,
         const float* bias);

  Scaling scaling_{};
  std::vector<int> order_;

 private:
  const size_t panel_bytes_;
  std::shared_ptr<char> data_;
  std::vector<float> bias_;
};

}  // namespace headrace
