// Choosing a token from a row of logits, without sorting the vocabulary.
#pragma once

#include "../kernels.h"
#include "vec.h"

namespace headrace {
namespace {

// The largest logit, or NaN if there is one.
float peak_of(const float* logits, int width) {
  Vec peaks = splat(-kInfinity), broken{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec value = load_up_to(logits + i, width - i, -kInfinity);
    peaks = larger(value, peaks);
    broken = value != value ? value : broken;
  }
  return max_of(peaks) + sum_of(broken);
}

int index_of(const float* logits, int width, float wanted) {
  int i = 0;
  while (i + kLanes <= width && max_of(load(logits + i)) != wanted) i += kLanes;
  while (i + 1 < width && logits[i] != wanted) ++i;  // another thread may have changed the row
  return i;
}

// Adds up `weights`, or counts if there are none, over the logits at or above `floor`.
double mass_from(const float* logits, const float* weights, int width, float floor) {
  constexpr int kRun = 64 * kLanes;  // short runs in float keep the rounding error small
  double total = 0;
  for (int first = 0; first < width; first += kRun) {
    Vec sums{};
    for (int i = first, end = smaller(width, first + kRun); i < end; i += kLanes) {
      const Vec weight = weights ? load(weights + i) : splat(1);
      sums += load_up_to(logits + i, width - i, -kInfinity) >= floor ? weight : Vec{};
    }
    total += sum_of(sums);
  }
  return total;
}

// Floats in order map to integers in order, which a bisection can halve exactly.
int64_t rank_of(float value) {
  const int32_t bits = load<int32_t>(&value);
  return bits < 0 ? -int64_t{bits & 0x7fffffff} : bits;
}

float float_at(int64_t rank) {
  const uint32_t bits = rank < 0 ? uint32_t(-rank) | 0x80000000 : uint32_t(rank);
  return load<float>(&bits);
}

// The highest floor in [floor, peak] that still keeps `wanted` mass.
float raise_floor(const float* logits, const float* weights, int width, float floor, float peak,
                  double wanted) {
  int64_t low = rank_of(floor), high = rank_of(peak);
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    if (mass_from(logits, weights, width, float_at(middle)) >= wanted) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return float_at(low);
}

int sample(const float* logits, int width, const Draw& draw, float* weights) {
  const float peak = peak_of(logits, width);
  if (!__builtin_isfinite(peak)) return -1;
  if (draw.temperature == 0) return index_of(logits, width, peak);

  for (int i = 0; i < width; i += kLanes) {
    const Vec value = load_up_to(logits + i, width - i, -kInfinity);
    store(weights + i, exponential((value - peak) / draw.temperature));
  }
  float floor = -__FLT_MAX__;
  if (draw.top_k > 0 && draw.top_k < width) {
    floor = raise_floor(logits, nullptr, width, floor, peak, draw.top_k);
  }
  if (draw.top_p < 1) {
    const double wanted = draw.top_p * mass_from(logits, weights, width, floor);
    floor = raise_floor(logits, weights, width, floor, peak, wanted);
  }
  for (int i = 0; i < width; i += kLanes) {
    const Vec weight = load(weights + i);
    const Vec kept = load_up_to(logits + i, width - i, -kInfinity) >= floor ? weight : Vec{};
    store(weights + i, weight >= draw.min_p ? kept : Vec{});
  }

  // Walk the cumulative weights in token order: whole vectors first, then single tokens.
  double left = draw.uniform * mass_from(logits, weights, width, floor);
  int i = 0;
  for (; i < width; i += kLanes) {
    const float mass = sum_of(load(weights + i));
    if (mass > left) break;
    left -= mass;
  }
  for (; i < width; ++i) {
    left -= weights[i];
    if (left < 0) return i;
  }
  return index_of(logits, width, peak);  // rounding ran off the end
}

void allow_only(float* logits, int width, const char* mask) {
  for (int i = 0; i < width; i += kLanes) {
    const Bits bits = ((load<uint32_t>(mask + i / 32 * 4) >> i % 32) + Bits{}) &
                      ((1 + Bits{}) << (Bits)lane_numbers());
    store_up_to(logits + i, width - i,
                bits != 0 ? load_up_to(logits + i, width - i, 0) : splat(-kInfinity));
  }
}

void log_softmax(const float* logits, int width, float* out) {
  const float peak = peak_of(logits, width);
  for (int i = 0; i < width; i += kLanes) {
    store_up_to(out + i, width - i, exponential(load_up_to(logits + i, width - i, 0) - peak));
  }
  double total = 0;
  for (int i = 0; i < width; i += kLanes) total += sum_of(load_up_to(out + i, width - i, 0));
  const float log_total = float(__builtin_log(total));
  for (int i = 0; i < width; ++i) out[i] = logits[i] - peak - log_total;
}

}  // namespace
}  // namespace headrace
