// A row of inputs for a product in bfloat16.
#pragma once

#include "../kernels.h"
#include "vec.h"

namespace headrace {
namespace {

constexpr int kGroupPairs = 64;

// Past the width it writes zeros, as the panel has them.
void round_inputs(const float* x, int width, float* out, size_t stride) {
  for (int at = 0; at < int(round_up(width, kBfloat16Run)); at += kLanes) {
    const __m256bh rounded = _mm512_cvtneps_pbh(at < width ? load_up_to(x + at, width - at, 0) : Vec{});
    std::memcpy(out + at / 2 / kGroupPairs * stride + at / 2 % kGroupPairs, &rounded, sizeof rounded);
  }
}

constexpr Format bfloat16_format(void (*multiply)(const LinearTask&)) {
  return {"bfloat16_pairs", layouts::bfloat16_pairs, multiply,
          round_inputs,     2 * kGroupPairs,         kGroupPairs};
}

}  // namespace
}  // namespace headrace
