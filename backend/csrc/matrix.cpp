#include "matrix.h"

#include <algorithm>

namespace headrace {

void quantize(Processor& processor, const StoredMatrix& floats, const Format& format, uint8_t* codes,
              uint16_t* scales) {
  const StoredMatrix result{format, floats.outputs, floats.inputs, codes, nullptr};
  const size_t groups = result.groups(), padded = result.padded_inputs();
  std::lock_guard lock(processor.in_use);
  processor.reserve_scratch(2 * padded);
  processor.pool.run(floats.outputs, [&](size_t output, int thread) {
    float* row = processor.scratch(thread);
    floats.format.layout.widen(floats.row(output).weights, floats.inputs, row);
    std::fill(row + floats.inputs, row + padded, 0.0f);
    if (format.mix) format.mix(row, int(groups));
    auto* whole = reinterpret_cast<int8_t*>(row + padded);
    format.quantize(row, int(groups), whole, scales + output * groups);
    format.layout.store(whole, padded, codes + output * result.row_bytes());
  });
}

Matrix::Matrix(Processor& processor, const Format& format, int outputs, int inputs, size_t panel_bytes,
               const float* bias)
    : format(format), outputs(outputs), inputs(inputs), panel_bytes_(panel_bytes) {
  bias_.resize(panels() * kPanelColumns);
  if (bias) std::copy_n(bias, outputs, bias_.begin());
  std::lock_guard lock(processor.in_use);
  data_ = processor.allocate(panels() * panel_bytes_);
}

Matrix::Matrix(Processor& processor, const StoredMatrix& stored, const float* bias)
    : Matrix(processor, stored.format, stored.outputs, stored.inputs,
             stored.format.layout.panel_bytes(stored.inputs), bias) {
  std::lock_guard lock(processor.in_use);
  processor.pool.run(panels(), [&](int index, int) {
    const int first = index * kPanelColumns, columns = std::min(kPanelColumns, outputs - first);
    StoredRow rows[kPanelColumns];
    for (int column = 0; column < columns; ++column) rows[column] = stored.row(first + column);
    format.layout.pack(rows, columns, inputs, panel(index));
  });
}

void Matrix::add_output_to(int output, float* row) const {
  const char* from = panel(output / kPanelColumns);
  if (!format.mix) return format.layout.add_column(from, output % kPanelColumns, inputs, row);
  std::vector<float> mixed(round_up(inputs, format.layout.group));
  format.layout.add_column(from, output % kPanelColumns, int(mixed.size()), mixed.data());
  format.mix(mixed.data(), int(mixed.size()) / format.layout.group);
  for (int input = 0; input < inputs; ++input) row[input] += mixed[input];
}

}  // namespace headrace
