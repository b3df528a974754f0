// A matrix in the layout of formats/grouped.h. It is filled in pieces, so that loading takes little
// memory beyond its own.
#pragma once

#include "matrix.h"

namespace headrace {

// Some outputs' weights, each array row by row. Those that the scaling lacks are null.
struct GroupedRows {
  int count;
  const uint8_t* codes;  // a byte each
  const uint8_t *scales, *shifts;
  const uint8_t *factors, *shift_factors;  // signed
};

class GroupedMatrix : public Matrix {
 public:
  // `order` is empty if the codes are those of the inputs in turn.
  GroupedMatrix(Processor& processor, const Format& format, Scaling scaling, int outputs, int inputs,
                std::vector<int> order, const float* bias);

  const Scaling& scaling() const { return scaling_; }
  void fill(Processor& processor, int first_output, const GroupedRows& rows);
  void add_output_to(int output, float* row) const override;

 private:
  void fill_column(const GroupedRows& rows, size_t row, int column, char* stage) const;
};

}  // namespace headrace
