// A row of inputs for integer weights. Each group of them is rounded by itself.
#pragma once

#include "rounding.h"

namespace headrace {
namespace {

template <class Code, int Group>
struct InputGroup {
  float scale;
  int32_t offset;  // takes away what the weights' stored zero adds to the products
  Code codes[Group];
};

// `Weights` have `Inputs`, which is an InputGroup; kGroup; kZero, which stands for 0 in their
// codes; and kLargest, a code's magnitude at most.
template <class Weights, bool Mixes>
void prepare_inputs(const float* x, int width, float* out, size_t stride) {
  constexpr int kGroup = Weights::kGroup;
  constexpr float kLevels = sizeof Weights::Inputs::codes == kGroup ? 127 : 32767;
  for (int first = 0; first < width; first += kGroup, out += stride) {
    auto* group = reinterpret_cast<typename Weights::Inputs*>(out);
    alignas(64) float row[kGroup];
    const int count =
        kGroup > kInt8Group ? int(round_up(smaller(kGroup, width - first), kMaxLanes)) : kGroup;
    copy_padded(x + first, width - first, count, row);
    if constexpr (Mixes) hadamard(row, kGroup);
    float step = step_for(row, count, kLevels);
    // Inputs are made no larger together than the largest weights can take in 31 bits.
    if constexpr (constexpr float kRoom = 0x1p31f / Weights::kLargest - kGroup;
                  kGroup * kLevels > kRoom) {
      Vec total{};
      for (int i = 0; i < count; i += kLanes)
        total = multiply_add(magnitude(load(row + i)), splat(1 / kRoom), total);
      step = larger(sum_of(total), step);
    }
    const int sum = write_codes(row, count, 1 / step, kLevels, group->codes);
    group->scale = step;
    group->offset = Weights::kZero ? as_byte_sum(-Weights::kZero * sum) : 0;
  }
}

}  // namespace
}  // namespace headrace
