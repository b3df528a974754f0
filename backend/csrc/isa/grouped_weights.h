// Reading the layout of formats/grouped.h into vectors. A lane is a column.
#pragma once

#include "../formats/grouped.h"
#include "panel.h"

namespace headrace {
namespace {

constexpr int kVectors = kPanelColumns / kLanes;

HEADRACE_INLINE Bits looked_up(const int8_t (&table)[16], Bits indices) {
#if defined(__AVX512BW__)
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return (Bits)_mm512_shuffle_epi8(entries, (__m512i)indices);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
#else
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Bits))));
  Bytes bytes = (Bytes)indices;
  for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = table[bytes[i]];
  return (Bits)bytes;
#endif
}

// read(unit, quad, column) gives four inputs' levels as bytes, each plus kZero.
template <int Width, int Group>
struct EvenCodes {
  static constexpr int kBits = Width, kGroup = Group, kZero = 1 << (Width - 1);
  static constexpr int kUnitBytes = Width * kPlaneLineBytes;

  // Moves a plane's bits up to bit `to`.
  static HEADRACE_INLINE Bits plane(const char* lines, int bits, int quad, int to) {
    const auto [line, shift] = plane_place(bits, quad);
    const Bits words = load<Bits>(lines + line * kPlaneLineBytes);
    const Bits moved = shift >= to ? words >> (shift - to) : words << (to - shift);
    return moved & 0x01010101u * (((1 << bits) - 1) << to);
  }

  static HEADRACE_INLINE Bits read(const char* unit, int quad, int column) {
    constexpr int kLow = low_bits(Width);
    const Bits low = plane(unit + 4 * column, kLow, quad, 0);
    if constexpr (kLow == Width) return low;
    return low | plane(unit + kLow * kPlaneLineBytes + 4 * column, Width - kLow, quad, kLow);
  }

  static HEADRACE_INLINE Vec level(Bits quad, int input) {
    return __builtin_convertvector((Ints)(quad >> 8 * input & 0xff) - kZero, Vec);
  }
};

struct UnevenCodes : EvenCodes<8, 32> {
  static constexpr int kBits = 4, kUnitBytes = 4 * kPlaneLineBytes;
  static HEADRACE_INLINE Bits read(const char* unit, int quad, int column) {
    return looked_up(kUnevenLevels, EvenCodes<4, 32>::read(unit, quad, column)) ^ 0x80808080;
  }
};

struct Float4Codes : EvenCodes<4, 32> {
  static constexpr int kZero = kFloat4Zero;
  static HEADRACE_INLINE Bits read(const char* unit, int quad, int column) {
    return looked_up(kFloat4Levels, EvenCodes::read(unit, quad, column));
  }
  static HEADRACE_INLINE Vec level(Bits quad, int input) {
    return EvenCodes::level(quad, input) - float(kZero - EvenCodes::kZero);
  }
};

// Its bytes are no levels, so only products in floats take it.
struct Float8Codes : EvenCodes<8, 32> {
  static HEADRACE_INLINE Vec level(Bits quad, int input) {
    return (Vec)((Bits)((Ints)(quad << (24 - 8 * input)) >> 4) & 0x87f00000) * 0x1p120f;
  }
};

// For each group of a stage: a weight is its level times the scale, plus the offset.
struct StageScales {
  Vec scales[kStageInputs / 16][kVectors], offsets[kStageInputs / 16][kVectors];

  template <int Group>
  __attribute__((noinline)) void read(const char* from, const Stage& stage, Scaling scaling,
                                      float zero) {
    if (scaling.type == Float::f16) return read_as<Float::f16, Group>(from, stage, scaling, zero);
    if (scaling.type == Float::bf16) return read_as<Float::bf16, Group>(from, stage, scaling, zero);
    if (scaling.type == Float::exponent)
      return read_as<Float::exponent, Group>(from, stage, scaling, zero);
    read_as<Float::f32, Group>(from, stage, scaling, zero);
  }

 private:
  template <Float Type>
  static HEADRACE_INLINE Vec floats(const char* line, int index) {
    const char* at = line + index * kLanes * float_bytes(Type);
    if constexpr (Type == Float::bf16) return (Vec)(widened_halves(at) << 16);
    if constexpr (Type == Float::exponent) return (Vec)((Bits)widened_bytes(at) << 24 >> 1);
    return Type == Float::f16 ? load_f16(at) : load(at);
  }

  template <Float Type, int Group>
  HEADRACE_INLINE void read_as(const char* block, const Stage stage, Scaling scaling, float zero) {
    const char* factors = block + stage.factors;
    const int groups = stage.inputs / Group, each = scaling.block / Group;
    for (int first = 0; first < groups; first += each, block += stage.block_bytes) {
      for (int g = first; g < smaller(groups, first + each); ++g, factors += stage.group_bytes) {
        HEADRACE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const auto times_factor = [&](Vec value, int index) {
            return scaling.has_factors ? value * floats_of_bytes(factors + index * kLanes) : value;
          };
          const Vec scale = scales[g][v] = times_factor(floats<Type>(block, v), v);
          if (scaling.shift == Shift::none) continue;
          const Vec shift = floats<Type>(block, kVectors + v);
          offsets[g][v] = scaling.shift == Shift::zeros
                              ? scale * (zero - shift)
                              : multiply_add(scale, splat(zero), times_factor(shift, kVectors + v));
        }
      }
    }
  }
};

}  // namespace
}  // namespace headrace
