// Grouped weights times rows of floats. A few inputs' weights are widened at a time.
#pragma once

#include "grouped_weights.h"
#include "linear.h"

namespace headrace {
namespace {

template <class Codes>
HEADRACE_INLINE void widen_unit(const char* unit, const StageScales& scales, int first_group,
                                bool has_offsets, float* lines) {
  for (size_t at = 0; at < Codes::kUnitBytes; at += kCacheLine) {
    Lookahead{uintptr_t(unit) + kStreamAhead + at, 0}.fetch();
  }
  for (int v = 0; v < kVectors; ++v) {
    HEADRACE_UNROLL
    for (int quad = 0; quad < kUnitInputs / 4; ++quad) {
      const int group = first_group + 4 * quad / Codes::kGroup;
      const Vec scale = scales.scales[group][v],
                offset = has_offsets ? scales.offsets[group][v] : Vec{};
      const Bits bytes = Codes::read(unit, quad, v * kLanes);
      HEADRACE_UNROLL
      for (int input = 0; input < 4; ++input) {
        store(lines + (4 * quad + input) * kPanelColumns + v * kLanes,
              multiply_add(Codes::level(bytes, input), scale, offset));
      }
    }
  }
}

template <class Codes>
void multiply_grouped_floats(const LinearTask& task) {
  constexpr int kRun = 128;  // inputs whose weights stay in the first-level cache
  alignas(64) float lines[kRun * kPanelColumns];
  StageScales scales;
  LinearTask part = task;
  part.panel = part.next_panel = reinterpret_cast<const char*>(lines), part.panel_bytes = 0;
  const char* from = task.panel;
  for (int left = task.depth; left > 0; left -= kStageInputs) {
    const Stage stage(task.scaling, Codes::kBits, Codes::kGroup, left);
    scales.read<Codes::kGroup>(from, stage, task.scaling, Codes::kZero);
    const char* unit = from + stage.units;
    for (int first = 0; first < stage.inputs; first += kRun) {
      part.depth = smaller(kRun, stage.inputs - first);
      for (int at = 0; at < part.depth; at += kUnitInputs, unit += Codes::kUnitBytes) {
        widen_unit<Codes>(unit, scales, (first + at) / Codes::kGroup, task.scaling.shift != Shift::none,
                          lines + at * kPanelColumns);
      }
      multiply_panel<FloatTiles<Float::f32>>(part);
      part.x += part.depth, part.bias = task.y, part.bias_stride = task.y_stride;
    }
    from += stage.bytes;
  }
}

}  // namespace
}  // namespace headrace
