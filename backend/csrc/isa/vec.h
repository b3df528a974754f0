// A vector of floats in the compiler's own vector syntax, as wide as the target allows.
//
// This folder is compiled once for each instruction set. It keeps to an unnamed namespace and
// avoids the standard library's templates, or the linker could give AVX code to other callers.
#pragma once

#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define HEADRACE_INLINE inline __attribute__((always_inline))
#define HEADRACE_UNROLL _Pragma("GCC unroll 16")

namespace headrace {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;  // registers that a tile may fill with sums
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
#else
constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

constexpr float kInfinity = __builtin_inff();

template <class T>
constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
HEADRACE_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

// The same result, NaNs included, in the one instruction that the compiler does not find.
#if defined(__AVX512F__)
HEADRACE_INLINE Vec larger(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
HEADRACE_INLINE Vec smaller(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, b, a); }
#elif defined(__AVX2__)
HEADRACE_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
HEADRACE_INLINE Vec smaller(Vec a, Vec b) { return _mm256_min_ps(b, a); }
#endif

template <class T = Vec>
HEADRACE_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

HEADRACE_INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

HEADRACE_INLINE Vec splat(float value) { return value - Vec{}; }

// Reads `count` floats, or a whole vector if there are more; other lanes get `fill`.
HEADRACE_INLINE Vec load_up_to(const float* from, int count, float fill) {
  if (count >= kLanes) return load(from);
  Vec value = splat(fill);
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

HEADRACE_INLINE void store_up_to(float* to, int count, Vec value) {
  if (count >= kLanes) return store(to, value);
  std::memcpy(to, &value, count * sizeof(float));
}

HEADRACE_INLINE Ints lane_numbers() {
  Ints numbers{};
  HEADRACE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The build turns contraction off, so this is the only place where rounding steps are fused.
HEADRACE_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// GCC would widen these in several steps, or lane by lane.
HEADRACE_INLINE Bits widened_halves(const void* from) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<Halves>(from), Bits);
#endif
}

HEADRACE_INLINE Ints widened_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

HEADRACE_INLINE Vec floats_of_bytes(const void* from) {
  return __builtin_convertvector(widened_bytes(from), Vec);
}

HEADRACE_INLINE Vec load_f16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  const Bits half = widened_halves(from);
  const Bits magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  const Bits finite = magnitude < 0x400 ? subnormal : normal;
  return (Vec)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

template <class Vector, class Combine>
HEADRACE_INLINE auto reduce(Vector value, Combine combine) {
  typedef decltype(+value[0]) Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &value, sizeof value);
  Quad quad = quads[0];
  for (int i = 1; i < kLanes / 4; ++i) quad = combine(quad, quads[i]);
  return combine(combine(quad[0], quad[2]), combine(quad[1], quad[3]));
}

template <class Vector>
HEADRACE_INLINE auto sum_of(Vector value) {
  return reduce(value, [](auto a, auto b) { return a + b; });
}

template <class Vector>
HEADRACE_INLINE auto max_of(Vector value) {
  return reduce(value, [](auto a, auto b) { return larger(a, b); });
}

// e^x for x up to 88. Exactly 1 at 0, and exactly 0 below -87.
HEADRACE_INLINE Vec exponential(Vec x) {
  const Vec rounder = splat(0x1.8p23f);  // adding this leaves an integer in the low bits
  const Vec shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Vec twos = shifted - rounder;
  // ln 2 in two parts, so that the first product is exact.
  Vec rest = multiply_add(twos, splat(-0.693359375f), x);
  rest = multiply_add(twos, splat(2.12194440e-4f), rest);
  Vec series = splat(1.0f / 5040);
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  HEADRACE_UNROLL
  for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.0f ? Vec{} : series * power;
}

// 2^x for x up to 127, given a polynomial for it from -1/2 to 1/2. Exactly 0 from -127 down, which
// masking relies on.
template <int Terms>
HEADRACE_INLINE Vec power_series(Vec x, const float (&terms)[Terms]) {
  x = larger(splat(-127), x);
  const Vec rounder = splat(0x1.8p23f + 127);  // adding this leaves an exponent in the low bits
  const Vec shifted = x + rounder, rest = x - (shifted - rounder);
  Vec series = splat(terms[0]);
  HEADRACE_UNROLL
  for (int i = 1; i < Terms; ++i) series = multiply_add(series, rest, splat(terms[i]));
  return series * (Vec)((Bits)shifted << 23);
}

// To 2 parts in 10^7, and exactly 1 at 0.
HEADRACE_INLINE Vec power_of_two(Vec x) {
  constexpr float kMinimax[] = {0.00132647273f, 0.00967151305f, 0.0555073375f,
                                0.240222421f,   0.693146978f,   1.0f};
  return power_series(x, kMinimax);
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `body(Count<count>)`, so that a tile's size is known when its registers are assigned.
template <int Max, class Body>
HEADRACE_INLINE void with_count(int count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, body);
  }
  body(Count<Max>{});
}

}  // namespace
}  // namespace headrace
