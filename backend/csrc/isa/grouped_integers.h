// Grouped weights times inputs that are rounded to integers, 32 at a time. One tile serves any
// number of rows, so a row's result does not depend on the others.
#pragma once

#include "grouped_weights.h"
#include "rounding.h"

namespace headrace {
namespace {

// A stage of one row. A group's sum begins at its start, which takes the codes' zero away.
template <class Code, int Group>
struct StageInputs {
  Code codes[kStageInputs];
  float scales[kStageInputs / kUnitInputs];
  float totals[kStageInputs / Group];
  int32_t starts[kStageInputs / Group];
};

template <int Group>
struct InBytes {
  using Inputs = StageInputs<int8_t, Group>;
  using Sums = ByteSums;
  static constexpr int kGroup = Group, kStepInputs = 4, kLevels = 127;
  static constexpr int kTileRows = kAccumulators > 12 ? 6 : 4;

  static constexpr int zero(int stored) { return stored == 128 ? kByteZero : stored; }
  static HEADRACE_INLINE Vec arranged(Vec x) { return x; }
  template <class Codes>
  static HEADRACE_INLINE Ints weights(const char* unit, int step, int column) {
    return (Ints)(Codes::read(unit, step, column) ^ 0x01010101u * (Codes::kZero - zero(Codes::kZero)));
  }
  static HEADRACE_INLINE void add(Sums& sums, Ints weights, Ints inputs) {
    add_byte_products(sums, (Bits)weights, inputs);
  }
};

// For levels of a whole byte, where the products of bytes would saturate.
struct InWords {
  using Inputs = StageInputs<int16_t, 32>;
  using Sums = Ints;
  static constexpr int kGroup = 32, kStepInputs = 2, kLevels = 32767, kTileRows = 6;

  static constexpr int zero(int stored) { return stored; }
  // A mask and a shift part a quad into its even bytes and its odd ones.
  static HEADRACE_INLINE Vec arranged(Vec x) {
    return ((lane_numbers() + 1) & 2) != 0 ? partners_of<3>(x) : x;
  }
  template <class Codes>
  static HEADRACE_INLINE Ints weights(const char* unit, int step, int column) {
    using Unsigned = uint16_t __attribute__((vector_size(sizeof(Ints))));
    const auto quad = (Unsigned)Codes::read(unit, step / 2, column);
    return (Ints)(step % 2 ? quad >> 8 : quad & 0xff);
  }
  static HEADRACE_INLINE void add(Sums& sums, Ints weights, Ints inputs) {
    add_word_products(sums, weights, inputs);
  }
};

// Gives a group's sum and its start. Sums in two halves of 16 bits fit only if each has its own.
template <class Math>
HEADRACE_INLINE int sum_and_start(Ints sums, int zero, int32_t& start) {
  if constexpr (sizeof(typename Math::Sums{}[0]) == 4) {
    const int total = sum_of(sums);
    return start = -zero * total, total;
  }
  const int both = sum_of((lane_numbers() & 2) != 0 ? sums * 65536 : sums);
  const int low = int16_t(both), high = (both - low) / 65536;
  return start = int32_t(uint16_t(-zero * low) | uint32_t(-zero * high) << 16), low + high;
}

template <class Math, int Zero>
void prepare_stages(const float* x, int width, float* out, size_t stride) {
  for (; width > 0; width -= kStageInputs, x += kStageInputs, out += stride) {
    auto& stage = *reinterpret_cast<typename Math::Inputs*>(out);
    const int count = smaller(width, kStageInputs);
    for (int at = 0; at < count; at += kUnitInputs) {
      stage.scales[at / kUnitInputs] = step_for(x + at, kUnitInputs, Math::kLevels);
    }
    for (int g = 0; g < count / Math::kGroup; ++g) {
      const float step = stage.scales[g * Math::kGroup / kUnitInputs], inverse = 1 / step;
      Ints sums{};
      for (int at = g * Math::kGroup; at < (g + 1) * Math::kGroup; at += kLanes) {
        const Ints whole = codes_of(Math::arranged(load(x + at)) * inverse, Math::kLevels);
        store_narrowed(stage.codes + at, whole);
        sums += whole;
      }
      stage.totals[g] = step * float(sum_and_start<Math>(sums, Math::zero(Zero), stage.starts[g]));
    }
  }
}

// Readers give a tile its weights: from the panel, or from a stage that was unpacked for many rows.
template <class Math, class Codes>
struct Packed {
  static constexpr int kUnitBytes = Codes::kUnitBytes, kFetches = kUnitBytes / kCacheLine;
  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    if (column == 0 && step * Math::kStepInputs % 4 == 0) {
      const int quad = step * Math::kStepInputs / 4;
      for (int line = kFetches * quad / 8; line < kFetches * (quad + 1) / 8; ++line) {
        fetch_near(unit + line * kCacheLine);
      }
    }
    return Math::template weights<Codes>(unit, step, column);
  }
};

template <class Math>
struct Unpacked {
  static constexpr int kUnitBytes = kUnitInputs / Math::kStepInputs * kPlaneLineBytes, kFetches = 4;
  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    return load<Ints>(unit + step * kPlaneLineBytes + 4 * column);
  }
};

template <class Math>
struct StageTask {
  const char* units;
  int count;  // of inputs
  const StageScales* scales;
  bool has_offsets;
  const typename Math::Inputs* inputs;
  const float* bias;  // only for the first stage; the others add to `y`
  float* y;
  size_t y_stride;
  Prefetches* prefetches;
};

template <int Rows, int Vectors, class Body>
HEADRACE_INLINE void each_of_tile(Body body) {
  HEADRACE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HEADRACE_UNROLL
    for (int v = 0; v < Vectors; ++v) body(r, v);
  }
}

// Gives where the lookahead has got to.
template <class Math, class Reader, int Rows, int Vectors>
__attribute__((noinline, flatten)) uintptr_t stage_tile(const StageTask<Math>& task, int row, int first,
                                                        Lookahead ahead) {
  constexpr int kSteps = kUnitInputs / Math::kStepInputs, kGroups = kUnitInputs / Math::kGroup;
  const auto* inputs = task.inputs + row;
  const StageScales& scales = *task.scales;
  float* y = task.y + row * task.y_stride + first * kLanes;
  Vec results[Rows][Vectors];
  each_of_tile<Rows, Vectors>([&](int r, int v) {
    results[r][v] = load((task.bias ? task.bias + first * kLanes : y + r * task.y_stride) + v * kLanes);
  });
  const char* unit = task.units + (Vectors == kVectors ? 0 : first * sizeof(Ints));
#pragma GCC unroll 1
  for (size_t u = 0, units = task.count / kUnitInputs; u < units; ++u, unit += Reader::kUnitBytes) {
    HEADRACE_UNROLL
    for (int part = 0; part < kGroups; ++part) {
      const size_t g = u * kGroups + part;
      typename Math::Sums sums[Rows][Vectors];
      each_of_tile<Rows, Vectors>(
          [&](int r, int v) { sums[r][v] = (typename Math::Sums)broadcast(inputs[r].starts + g); });
      HEADRACE_UNROLL
      for (int step = part * kSteps / kGroups; step < (part + 1) * kSteps / kGroups; ++step) {
        constexpr int kFetches = Reader::kFetches;
        for (int i = kFetches * step / kSteps; i < kFetches * (step + 1) / kSteps; ++i) ahead.fetch();
        Ints weights[Vectors];
        each_of_tile<1, Vectors>(
            [&](int, int v) { weights[v] = Reader::read(unit, step, v * kLanes); });
        each_of_tile<Rows, Vectors>([&](int r, int v) {
          const auto* codes = inputs[r].codes + u * kUnitInputs + step * Math::kStepInputs;
          Math::add(sums[r][v], weights[v], broadcast(codes));
        });
      }
      each_of_tile<Rows, Vectors>([&](int r, int v) {
        results[r][v] = multiply_add(__builtin_convertvector(total_of(sums[r][v]), Vec),
                                     scales.scales[g][first + v] * inputs[r].scales[u], results[r][v]);
      });
    }
  }
  for (int g = 0; task.has_offsets && g < task.count / Math::kGroup; ++g) {
    each_of_tile<Rows, Vectors>([&](int r, int v) {
      results[r][v] =
          multiply_add(scales.offsets[g][first + v], splat(inputs[r].totals[g]), results[r][v]);
    });
  }
  each_of_tile<Rows, Vectors>(
      [&](int r, int v) { store(y + r * task.y_stride + v * kLanes, results[r][v]); });
  return ahead.next;
}

template <class Math, class Codes>
HEADRACE_INLINE void unpack_stage(const char* unit, int count, Ints* to) {
  for (; count > 0; count -= kUnitInputs, unit += Codes::kUnitBytes) {
    HEADRACE_UNROLL
    for (int step = 0; step < kUnitInputs / Math::kStepInputs; ++step) {
      each_of_tile<1, kVectors>(
          [&](int, int v) { *to++ = Math::template weights<Codes>(unit, step, v * kLanes); });
    }
  }
}

template <class Math>
__attribute__((noinline)) void multiply_unpacked(const StageTask<Math>& task, int rows,
                                                 Lookahead& ahead) {
  const int tiles = divide_up(rows, Math::kTileRows);
  for (int tile = 0; tile < tiles; ++tile) {
    const int row = rows * tile / tiles;
    with_count<Math::kTileRows>(rows * (tile + 1) / tiles - row, [&](auto count) {
      for (int first = 0; first < kVectors; first += 2) {
        fetch_some(task.prefetches);
        ahead.next = stage_tile<Math, Unpacked<Math>, count.value, 2>(task, row, first, ahead);
      }
    });
  }
}

template <class Math, class Codes>
void multiply_grouped(const LinearTask& task) {
  constexpr int kFewRows = 8 / kVectors;
  // Few rows are bound by memory, and read the panel as a stream. Many share out fetching the next.
  const bool are_few = task.rows <= kFewRows;
  const size_t fetches = size_t(divide_up(task.rows, Math::kTileRows)) * (kVectors / 2) *
                         (task.depth / kUnitInputs) * Unpacked<Math>::kFetches;
  Lookahead ahead{(uintptr_t)task.next_panel, (task.panel_bytes + fetches - 1) / fetches};
  Ints unpacked[kStageInputs / Math::kStepInputs * kVectors];
  StageScales scales;
  StageTask<Math> part{nullptr,        0,         &scales, task.scaling.shift != Shift::none,
                       nullptr,        task.bias, task.y,  task.y_stride,
                       task.prefetches};
  const char* from = task.panel;
  const float* x = task.x;
  for (int left = task.depth; left > 0; left -= kStageInputs, x += task.x_stride) {
    const Stage stage(task.scaling, Codes::kBits, Codes::kGroup, left);
    if (are_few) {
      ahead = {(uintptr_t)from + kStreamAhead, kCacheLine};
      for (int at = 0; at < stage.units; at += kCacheLine) ahead.fetch();
    }
    scales.read<Codes::kGroup>(from, stage, task.scaling, Codes::kZero);
    part.units = from + stage.units, part.count = stage.inputs;
    part.inputs = reinterpret_cast<const typename Math::Inputs*>(x);
    if (are_few) {
      with_count<kFewRows>(task.rows, [&](auto rows) {
        stage_tile<Math, Packed<Math, Codes>, rows.value, kVectors>(part, 0, 0, ahead);
      });
    } else {
      unpack_stage<Math, Codes>(part.units, part.count, unpacked);
      part.units = reinterpret_cast<const char*>(unpacked);
      multiply_unpacked(part, task.rows, ahead);
    }
    from += stage.bytes, part.bias = nullptr;
  }
}

#if defined(HEADRACE_BYTE_PRODUCTS)
using ForWholeBytes = InBytes<32>;
#else
using ForWholeBytes = InWords;
#endif

template <class Codes, class Math = InBytes<Codes::kGroup>>
constexpr Format grouped_format(const char* name, const Layout& layout) {
  return {name,
          layout,
          multiply_grouped<Math, Codes>,
          prepare_stages<Math, Codes::kZero>,
          kStageInputs,
          sizeof(typename Math::Inputs) / sizeof(float)};
}

}  // namespace
}  // namespace headrace
