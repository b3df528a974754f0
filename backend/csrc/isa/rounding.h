// Rounding floats to integer codes. Nothing here is summed across lanes in floats, so every
// instruction set gives the same codes.
#pragma once

#include "../kernels.h"
#include "integer_sums.h"

namespace headrace {
namespace {

HEADRACE_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

HEADRACE_INLINE Vec to_bf16(Vec x, uint32_t carry) { return (Vec)(((Bits)x + carry) & 0xffff0000); }

constexpr float kRounder = 0x1.8p23f;  // adding this leaves a whole number in the low bits

// A NaN becomes `low`.
HEADRACE_INLINE Vec clamped(Vec x, float low, float high) {
  return smaller(larger(x, splat(low)), splat(high));
}

HEADRACE_INLINE Vec rounded(Vec x, float low, float high) {
  return (clamped(x, low, high) + kRounder) - kRounder;
}

// The step that makes the largest of some numbers `levels` steps. A NaN among them makes it NaN.
HEADRACE_INLINE float step_for(const float* x, int count, float levels) {
  Ints peaks{};  // magnitudes order as integers do, with NaN on top
  for (int i = 0; i < count; i += kLanes) peaks = larger(peaks, (Ints)magnitude(load(x + i)));
  const int32_t peak = max_of(peaks);
  return larger(1e-30f, load<float>(&peak) / levels);
}

template <class Code>
HEADRACE_INLINE void store_narrowed(Code* to, Ints whole) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Code) == 1) {
    return _mm_storeu_si128((__m128i*)to, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)whole));
  }
#endif
  using LaneWords = int16_t __attribute__((vector_size(kLanes * 2)));
  typedef Code LaneCodes __attribute__((vector_size(kLanes * sizeof(Code))));
  const auto codes = __builtin_convertvector(__builtin_convertvector(whole, LaneWords), LaneCodes);
  std::memcpy(to, &codes, sizeof codes);
}

HEADRACE_INLINE Ints codes_of(Vec x, float levels) {
  return (Ints)(clamped(x, -levels, levels) + kRounder) - (Ints)splat(kRounder);
}

// Writes a whole number of vectors, and gives the codes' sum.
template <class Code>
HEADRACE_INLINE int write_codes(const float* x, int count, float inverse, float levels, Code* to) {
  Ints sums{};
  for (int i = 0; i < count; i += kLanes) {
    const Ints whole = codes_of(load(x + i) * inverse, levels);
    store_narrowed(to + i, whole);
    sums += whole;
  }
  return sum_of(sums);
}

HEADRACE_INLINE void copy_padded(const float* from, int count, int padded, float* to) {
  for (int i = 0; i < padded; i += kLanes)
    store(to + i, i < count ? load_up_to(from + i, count - i, 0) : Vec{});
}

// Each lane gets the one whose number differs from its own in this bit.
template <int Bit>
HEADRACE_INLINE Vec partners_of(Vec x) {
#if defined(__clang__)
  Vec partners{};
  for (int lane = 0; lane < kLanes; ++lane) partners[lane] = x[lane ^ Bit];
  return partners;
#else
  return __builtin_shuffle(x, lane_numbers() ^ Bit);
#endif
}

template <int Distance = 1>
HEADRACE_INLINE Vec hadamard_of_lanes(Vec x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    const Vec signs = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
    return hadamard_of_lanes<2 * Distance>(multiply_add(x, signs, partners_of<Distance>(x)));
  }
}

// The Hadamard transform, which spreads an outlier over all `size` numbers, a power of two. It
// keeps dot products, and is its own inverse.
HEADRACE_INLINE void hadamard(const float* from, int size, float* x) {
  const float scale = 1 / __builtin_sqrtf(float(size));
  for (int i = 0; i < size; i += kLanes) store(x + i, hadamard_of_lanes(load(from + i) * scale));
#pragma GCC unroll 4
  for (int distance = kLanes; distance < size; distance *= 2) {
#pragma GCC unroll 4
    for (int i = 0; i < size; i += kLanes) {
      if (i & distance) continue;
      const Vec low = load(x + i), high = load(x + i + distance);
      store(x + i, low + high), store(x + i + distance, low - high);
    }
  }
}

}  // namespace
}  // namespace headrace
