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

template <class Weights>
HEADRACE_INLINE float input_step(const float* x, int count) {
  const float step = step_for(x, count, Weights::kLevels);
  // Inputs are made no larger together than the largest weights can take in 31 bits.
  constexpr float kRoom = 0x1p31f / Weights::kLargest - Weights::kGroup;
  if constexpr (Weights::kGroup * Weights::kLevels <= kRoom) return step;
  Vec total{};
  for (int i = 0; i < count; i += kLanes) {
    total = multiply_add(magnitude(load(x + i)), splat(1 / kRoom), total);
  }
  return larger(sum_of(total), step);
}

// Each stage goes over all groups, so that one group's latency hides behind the others.
template <class Weights, bool Mixes, int Most>
HEADRACE_INLINE void prepare_groups(const float* x, int groups, int count, float* out, size_t stride) {
  constexpr int kGroup = Weights::kGroup;
  alignas(64) float mixed[Mixes ? Most * kGroup : 1];
  float steps[Most];
  if constexpr (Mixes) {
    for (int g = 0; g < groups; ++g) hadamard(x + g * kGroup, kGroup, mixed + g * kGroup);
    x = mixed;
  }
  for (int g = 0; g < groups; ++g) steps[g] = input_step<Weights>(x + g * kGroup, count);
  for (int g = 0; g < groups; ++g) {
    auto& group = *reinterpret_cast<typename Weights::Inputs*>(out + g * stride);
    const int sum = write_codes(x + g * kGroup, count, 1 / steps[g], Weights::kLevels, group.codes);
    group.scale = steps[g];
    group.offset = Weights::kZero ? as_byte_sum(-Weights::kZero * sum) : 0;
    Weights::complete(group, count);
  }
}

// `Weights` have `Inputs`, which is like an InputGroup; kGroup; kZero, which stands for 0 in their
// codes; kLargest and kLevels, the largest magnitudes of their codes and of the inputs'; and
// complete(inputs, count), for whatever else their product needs.
template <class Weights, bool Mixes>
void prepare_inputs(const float* x, int width, float* out, size_t stride) {
  constexpr int kGroup = Weights::kGroup, kMost = 16;
  const int whole = width / kGroup, rest = width % kGroup;
  for (int g = 0; g < whole; g += kMost) {
    prepare_groups<Weights, Mixes, kMost>(x + g * kGroup, smaller(kMost, whole - g), kGroup,
                                          out + g * stride, stride);
  }
  if (!rest) return;
  alignas(64) float row[kGroup];
  const int count = smaller(kGroup, int(round_up(rest, kInt8Group)));
  copy_padded(x + whole * kGroup, rest, count, row);
  prepare_groups<Weights, Mixes, 1>(row, 1, count, out + whole * stride, stride);
}

}  // namespace
}  // namespace headrace
