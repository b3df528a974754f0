// Rounding weights to integers. Nothing here is summed across lanes in floats, so every instruction
// set gives the same codes.
#pragma once

#include "rounding.h"

namespace headrace {
namespace {

inline void mix_groups(float* row, int groups) {
  for (; groups > 0; --groups, row += kInt8Group) hadamard(row, kInt8Group, row);
}

// Rounded up, so that nothing is clipped.
inline Vec int8_scales(const Vec*, Vec extreme) { return to_bf16(magnitude(extreme) / 127, 0xffff); }

// A lane is a group. Tries scales that put its extreme weight at or near either end of -8 to 7,
// refits each to its codes by least squares, and keeps the one with the least error. An error counts
// by its weight's square: a plain fit trims the largest weights, which models can least spare.
inline Vec int4_scales(const Vec* weights, Vec extreme) {
  constexpr float kEnds[] = {-8, -8.2f, -7.8f, -7.6f, -7.4f, -7.2f, -7, 7, 7.3f};
  Vec best = extreme / -8, best_gain{};
  Vec importance[kInt4Group];
  for (int i = 0; i < kInt4Group; ++i) importance[i] = (weights[i] / extreme) * (weights[i] / extreme);
  for (float end : kEnds) {
    const Vec inverse = end / extreme;
    Vec along{}, squares{};
    for (int i = 0; i < kInt4Group; ++i) {
      const Vec code = rounded(weights[i] * inverse, -8, 7);
      along += importance[i] * code * weights[i];
      squares += importance[i] * code * code;
    }
    const Vec scale = along / squares, gain = along * scale;
    best = gain > best_gain ? scale : best;
    best_gain = gain > best_gain ? gain : best_gain;
  }
  return to_bf16(best, 0x8000);
}

template <int size, int highest, Vec (*scales_of)(const Vec*, Vec), int lowest = -highest>
void quantize_weights(const float* row, int groups, int8_t* codes, uint16_t* scales) {
  for (int first = 0; first < groups; first += kLanes) {
    const int lanes = smaller(kLanes, groups - first);
    Vec weights[size] = {}, extreme{};
    for (int i = 0; i < size; ++i) {
      for (int lane = 0; lane < lanes; ++lane) weights[i][lane] = row[(first + lane) * size + i];
      extreme = (Ints)magnitude(weights[i]) > (Ints)magnitude(extreme) ? weights[i] : extreme;
    }
    const Vec scale = scales_of(weights, extreme);
    const Vec inverse = scale == 0 ? Vec{} : 1 / scale;
    for (int i = 0; i < size; ++i) {
      const Vec code = rounded(weights[i] * inverse, lowest, highest);
      for (int lane = 0; lane < lanes; ++lane) codes[(first + lane) * size + i] = int8_t(code[lane]);
    }
    for (int lane = 0; lane < lanes; ++lane) scales[first + lane] = ((Bits)scale)[lane] >> 16;
  }
}

}  // namespace
}  // namespace headrace
