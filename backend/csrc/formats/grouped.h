// Weights that another program has quantized, kept exactly as it left them:
//
//   weight = scale * factor * (code - zero) + minimum * its own factor
//
// A block of inputs shares a scale, and a zero or a minimum. A group of 16 or 32 shares the factors.
// A panel is cut into stages of 256 inputs. Each has the lines of its blocks, then those of its
// groups, and then units of 32 inputs. A line has one number for each column.
#pragma once

#include "layout.h"

namespace headrace {

constexpr int kStageInputs = 256, kUnitInputs = 32;
constexpr int kPlaneLineBytes = 4 * kPanelColumns;

namespace {

// What each of IQ4_NL's codes stands for.
constexpr int8_t kUnevenLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

// Twice what each of MXFP4's codes stands for, plus the zero.
constexpr int kFloat4Zero = 12;
constexpr int8_t kFloat4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// A unit has its codes' low bits in one plane, and any others in a second. A plane of b bits is b
// lines, with four bytes for each column. Those hold four consecutive inputs at each shift.
constexpr int low_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

struct PlanePlace {
  int line, shift;
};

constexpr PlanePlace plane_place(int bits, int quad) { return {quad * bits / 8, quad * bits % 8}; }

constexpr int float_bytes(Float type) {
  return type == Float::f32 ? 4 : type == Float::exponent ? 1 : 2;
}

// Offsets are in bytes from the stage's start.
struct Stage {
  int inputs, blocks, block_bytes, group_bytes, factors, units, bytes;

  Stage(const Scaling& scaling, int bits, int group, int inputs_left)
      : inputs(inputs_left < kStageInputs ? inputs_left : kStageInputs),
        blocks(divide_up(inputs, scaling.block)),
        block_bytes(kPanelColumns * float_bytes(scaling.type) * (1 + (scaling.shift != Shift::none))),
        group_bytes(kPanelColumns * scaling.has_factors * (1 + (scaling.shift == Shift::minimums))),
        factors(blocks * block_bytes),
        units(int(round_up(factors + inputs / group * group_bytes, 64))),
        bytes(units + inputs / kUnitInputs * bits * kPlaneLineBytes) {}
};

}  // namespace
}  // namespace headrace
