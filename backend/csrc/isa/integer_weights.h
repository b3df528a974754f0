// How each integer format's panel is read. A class reads it in units of `kUnitBytes`. A unit has
// `kSteps` steps, and in each, a lane multiplies 32 bits of inputs.
#pragma once

#include "integer_inputs.h"

namespace headrace {
namespace {

template <int Group>
struct TimesWords {
  using Inputs = InputGroup<int16_t, Group>;
  using Sums = Ints;
  static constexpr int kGroup = Group, kZero = 0, kStepInputs = 2;
  static constexpr int kLevels = 32767 - 2047;  // so that an input plus a weight fits 16 bits
  static constexpr bool kAlwaysStreams = false;
  static void complete(Inputs&, int) {}
  static HEADRACE_INLINE void add(Ints& sums, Ints weights, Ints inputs) {
    add_word_products(sums, weights, inputs);
  }
};

template <int Group, int Zero>
struct TimesBytes {
  using Inputs = InputGroup<int8_t, Group>;
  using Sums = ByteSums;
  static constexpr int kGroup = Group, kZero = Zero, kLargest = 256, kStepInputs = 4;
  static constexpr int kLevels = 127;
  // Their groups are short, so storing the results after each would cost more than unpacking again.
  static constexpr bool kAlwaysStreams = kAccumulators > 12;
  static constexpr int kTileRows = kAlwaysStreams ? kAccumulators / 4 : Group == kInt4Group ? 5 : 6;
  static void complete(Inputs&, int) {}
  static HEADRACE_INLINE void add(ByteSums& sums, Ints weights, Ints inputs) {
    add_byte_products(sums, (Bits)weights, inputs);
  }
};

struct Int12 : TimesWords<kInt12Group> {
  static constexpr int kLargest = 2047, kSteps = 4, kUnitBytes = 12 * kPanelColumns;
  static constexpr int kTileRows = kAccumulators / 2;
  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    const auto line = [&](int index) {
      return load<Words>(unit + (index * kPanelColumns + column) * 4);
    };
    if (step < 3) return (Ints)(line(step) >> 4);
    using Unsigned = uint16_t __attribute__((vector_size(kLanes * 4)));
    const Words high = (Words)((Unsigned)line(0) << 12) >> 4, middle = (Words)((Unsigned)line(1) << 4);
    return (Ints)high | ((Ints)middle & 0x00f000f0) | ((Ints)line(2) & 0x000f000f);
  }
};

struct Int8Pairs : TimesWords<kInt8Group> {
  static constexpr int kLargest = 128, kSteps = 2, kUnitBytes = 4 * kPanelColumns;
  static constexpr int kTileRows = kAccumulators / 2;
  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    return load_widened(unit + (step * kPanelColumns + column) * 2);
  }
};

// Only where products of whole bytes do not saturate.
struct Int8Quads : TimesBytes<kInt8Group, kByteZero> {
  static constexpr int kSteps = 4, kUnitBytes = 16 * kPanelColumns;
  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    return load<Ints>(unit + (step * kPanelColumns + column) * 4);
  }
};

struct Int4 : TimesBytes<kInt4Group, 8> {
  static constexpr int kSteps = 8, kUnitBytes = 16 * kPanelColumns;
  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    return (Ints)(load<Bits>(unit + (step / 2 * kPanelColumns + column) * 4) >> (step % 2 * 4) &
                  0x0f0f0f0f);
  }
};

}  // namespace
}  // namespace headrace
