// Rounding inputs and weights to integers. Nothing here is fused or summed across lanes in floats,
// so every instruction set gives the same codes.
#pragma once

#include "../kernels.h"
#include "integer_sums.h"

namespace headrace {
namespace {

using LaneWords = int16_t __attribute__((vector_size(kLanes * 2)));
using LaneBytes = int8_t __attribute__((vector_size(kLanes)));

HEADRACE_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// To the nearest whole number. A NaN becomes `low`.
HEADRACE_INLINE Vec rounded(Vec x, float low, float high) {
  const Vec above = x > low ? x : splat(low);
  return ((above < high ? above : splat(high)) + 0x1.8p23f) - 0x1.8p23f;
}

// The step that makes the largest of some inputs `levels` steps. A NaN among them makes it NaN.
HEADRACE_INLINE float step_for(const float* x, int count, float levels) {
  Ints peaks{};  // magnitudes order as integers do, with NaN on top
  for (int i = 0; i < count; i += kLanes) {
    peaks = larger(peaks, (Ints)magnitude(load_up_to(x + i, count - i, 0)));
  }
  const int32_t peak = max_of(peaks);
  return larger(1e-30f, load<float>(&peak) / levels);
}

HEADRACE_INLINE Ints codes_of(const float* x, int left, float inverse, float levels) {
  if (left <= 0) return Ints{};
  return __builtin_convertvector(rounded(load_up_to(x, left, 0) * inverse, -levels, levels), Ints);
}

void int8_inputs(const float* x, int width, float* out) {
  out[0] = step_for(x, width, 32767);
  const float inverse = 1 / out[0];
  for (int i = 0, end = (width + kInt8Group - 1) / kInt8Group * kInt8Group; i < end; i += kLanes) {
    const auto words = __builtin_convertvector(codes_of(x + i, width - i, inverse, 32767), LaneWords);
    std::memcpy(out + kInt8InputHeader + i / 2, &words, sizeof words);
  }
}

void int4_inputs(const float* x, int width, float* out) {
  auto* group = reinterpret_cast<Int4Inputs*>(out);
  for (int first = 0; first < width; first += kInt4Group, ++group) {
    group->scale = step_for(x + first, smaller(kInt4Group, width - first), 127);
    const float inverse = 1 / group->scale;
    Ints sums{};
    for (int i = 0; i < kInt4Group; i += kLanes) {
      const Ints codes = codes_of(x + first + i, width - first - i, inverse, 127);
      const auto bytes = __builtin_convertvector(__builtin_convertvector(codes, LaneWords), LaneBytes);
      std::memcpy(group->codes + i, &bytes, sizeof bytes);
      sums += codes;
    }
    group->offset = as_byte_sum(int16_t(-8 * sum_of(sums)));
  }
}

HEADRACE_INLINE Vec to_bf16(Vec x, uint32_t carry) { return (Vec)(((Bits)x + carry) & 0xffff0000); }

// Rounded up, so that nothing is clipped.
Vec int8_scales(const Vec*, Vec extreme) { return to_bf16(magnitude(extreme) / 127, 0xffff); }

// A lane is a group. Tries scales that put its extreme weight at or near either end of -8 to 7,
// refits each to its codes by least squares, and keeps the one with the least error. An error counts
// by its weight's square: a plain fit trims the largest weights, which models can least spare.
Vec int4_scales(const Vec* weights, Vec extreme) {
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
