// Matrix product on integer weights. Sums within a group are exact, and groups are added in order,
// so a row's result does not depend on its tile.
//
// A class of `Weights` reads a panel in units of `kUnitBytes`. A unit has `kSteps` steps, and in
// each, a lane multiplies 32 bits of inputs.
#pragma once

#include "integer_inputs.h"
#include "panel.h"

namespace headrace {
namespace {

template <int Group>
struct TimesWords {
  using Inputs = InputGroup<int16_t, Group>;
  using Sums = Ints;
  static constexpr int kGroup = Group, kZero = 0, kStepInputs = 2;
  static HEADRACE_INLINE void add(Ints& sums, Ints weights, Ints inputs) {
    add_word_products(sums, weights, inputs);
  }
};

template <int Group, int Zero>
struct TimesBytes {
  using Inputs = InputGroup<int8_t, Group>;
  using Sums = ByteSums;
  static constexpr int kGroup = Group, kZero = Zero, kLargest = 2 * Zero, kStepInputs = 4;
  static HEADRACE_INLINE void add(ByteSums& sums, Ints weights, Ints inputs) {
    add_byte_products(sums, (Bits)weights, inputs);
  }
};

struct Int12 : TimesWords<kInt12Group> {
  static constexpr int kLargest = 2047, kSteps = 4, kUnitBytes = 12 * kPanelColumns;
  static constexpr int kTileRows = kLanes == 16 ? 12 : 6;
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
  static constexpr int kTileRows = kLanes == 16 ? 12 : 6;
  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    return load_widened(unit + (step * kPanelColumns + column) * 2);
  }
};

// Only where products of whole bytes do not saturate.
struct Int8Quads : TimesBytes<kInt8Group, 128> {
  static constexpr int kSteps = 4, kUnitBytes = 16 * kPanelColumns;
  static constexpr int kTileRows = kLanes == 16 ? 12 : 6;
  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    return load<Ints>(unit + (step * kPanelColumns + column) * 4);
  }
};

struct Int4 : TimesBytes<kInt4Group, 8> {
  static constexpr int kSteps = 8, kUnitBytes = 16 * kPanelColumns;
  static constexpr int kTileRows = kLanes == 16 ? 12 : 5;
  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    return (Ints)(load<Bits>(unit + (step / 2 * kPanelColumns + column) * 4) >> (step % 2 * 4) &
                  0x0f0f0f0f);
  }
};

// Calls body(r, v, column) for each vector of a tile; v is twice its slice, plus 1 on the right.
template <int Rows, int Slices, class Body>
HEADRACE_INLINE void each_vector(int slice, Body body) {
  HEADRACE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HEADRACE_UNROLL
    for (int v = 0; v < 2 * Slices; ++v) body(r, v, (slice + v / 2) * kLanes + v % 2 * kHalfPanel);
  }
}

// Weights whose lanes were written out once, for many rows to read.
template <class Weights>
struct Unpacked : Weights {
  static constexpr int kSteps = 4, kUnitBytes = 16 * kPanelColumns;
  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    return load<Ints>(unit + (step * kPanelColumns + column) * 4);
  }
};

template <class Weights>
constexpr ptrdiff_t kGroupBytes =
    Weights::kGroup / (Weights::kSteps * Weights::kStepInputs) * Weights::kUnitBytes;

// Adds one group's products to `y`; or for the first group, to the `bias`. It calls
// fetch(unit, step) as it goes.
template <class Weights, int Rows, int Slices, class Fetch>
HEADRACE_INLINE void add_group(const char* scale_line, const char* unit, const char* stop,
                               const float* x, int slice, const float* bias, float* y, size_t y_stride,
                               Fetch fetch) {
  using Inputs = typename Weights::Inputs;
  const auto* inputs = reinterpret_cast<const Inputs*>(x);
  typename Weights::Sums sums[Rows][2 * Slices];
  each_vector<Rows, Slices>(slice, [&](int r, int v, int) {
    sums[r][v] = (typename Weights::Sums)(Weights::kZero ? broadcast(&inputs[r].offset) : Ints{});
  });
  const char* codes = reinterpret_cast<const char*>(inputs->codes);
#pragma GCC unroll 1
  do {
    HEADRACE_UNROLL
    for (int step = 0; step < Weights::kSteps; ++step) {
      fetch(unit, step);
      Ints weights[2 * Slices];
      each_vector<1, Slices>(slice,
                             [&](int, int v, int at) { weights[v] = Weights::read(unit, step, at); });
      each_vector<Rows, Slices>(slice, [&](int r, int v, int) {
        Weights::add(sums[r][v], weights[v], broadcast(codes + r * sizeof(Inputs) + 4 * step));
      });
    }
    unit += Weights::kUnitBytes, codes += 4 * Weights::kSteps;
  }
  while (unit != stop);
  Vec scales[2 * Slices];
  HEADRACE_UNROLL
  for (int s = 0; s < Slices; ++s)
    load_bf16_slice(scale_line, slice + s, scales[2 * s], scales[2 * s + 1]);
  each_vector<Rows, Slices>(slice, [&](int r, int v, int at) {
    const Vec sum = __builtin_convertvector(total_of(sums[r][v]), Vec);
    store(y + at, multiply_add(sum, scales[v] * inputs[r].scale, load((bias ? bias : y) + at)));
    if (v + 1 < 2 * Slices) return;
    y += y_stride;
    asm("" : "+r"(y));  // or the compiler keeps an address for each row
  });
}

template <class Weights>
struct IntegerTiles {
  static constexpr int kTileRows = Weights::kTileRows,
                       kInputFloats = sizeof(typename Weights::Inputs) / 4;

  // The last group of a panel may be short.
  static HEADRACE_INLINE const char* end_of(const char* group, const LinearTask& task) {
    return group +
           smaller<ptrdiff_t>(kCacheLine + kGroupBytes<Weights>, task.panel + task.panel_bytes - group);
  }

  static HEADRACE_INLINE const float* bias_for(const char* group, const LinearTask& task) {
    return group == task.panel ? task.bias : nullptr;
  }

  template <int Rows, int Slices>
  __attribute__((noinline, flatten)) static void tile(const LinearTask& given, int row, int slice,
                                                      Lookahead ahead) {
    const LinearTask task = given;
    const float* x = task.x + row * kInputFloats;
    for (const char* group = task.panel; group != task.panel + task.panel_bytes; x += task.x_stride) {
      const char* stop = end_of(group, task);
      ahead.fetch();
      add_group<Weights, Rows, Slices>(group, group + kCacheLine, stop, x, slice, bias_for(group, task),
                                       task.y + row * task.y_stride, task.y_stride,
                                       [&](const char* unit, int step) {
                                         constexpr int kLines = Weights::kUnitBytes / kCacheLine;
                                         HEADRACE_UNROLL
                                         for (int line = kLines * step / Weights::kSteps;
                                              line < kLines * (step + 1) / Weights::kSteps; ++line) {
                                           ahead.fetch();
                                           fetch_near(unit + line * kCacheLine);
                                         }
                                       });
      group = stop;
    }
  }

  template <int Rows>
  __attribute__((noinline, flatten)) static uintptr_t unpacked_tile(const char* scale_line,
                                                                    const char* lanes, const char* stop,
                                                                    const float* x, const float* bias,
                                                                    float* y, size_t y_stride,
                                                                    Lookahead ahead) {
    for (int slice = 0; slice < kSlices; ++slice) {
      add_group<Unpacked<Weights>, Rows, 1>(scale_line, lanes, stop, x, slice, bias, y, y_stride,
                                            [&](const char*, int step) {
                                              if (step % 2 == 0) ahead.fetch();
                                            });
    }
    return ahead.next;
  }

  // Each group is unpacked once and stays in the first-level cache, while the rows pass by it.
  static void multiply_unpacked(const LinearTask& task, int first, int count, Lookahead& ahead) {
    alignas(64) char lanes[kGroupBytes<Unpacked<Weights>>];
    const float* x = task.x;
    for (const char* group = task.panel; group != task.panel + task.panel_bytes; x += task.x_stride) {
      const char *unit = group + kCacheLine, *const stop = end_of(group, task);
      char* to = lanes;
      for (; unit != stop; unit += Weights::kUnitBytes) {
        HEADRACE_UNROLL
        for (int step = 0; step < Weights::kSteps; ++step) {
          HEADRACE_UNROLL
          for (int column = 0; column < kPanelColumns; column += kLanes, to += sizeof(Ints)) {
            store(reinterpret_cast<float*>(to), (Vec)Weights::read(unit, step, column));
          }
        }
      }
      for (int row = first; row < first + count; row += kTileRows) {
        with_count<kTileRows>(first + count - row, [&](auto rows) {
          ahead.next =
              unpacked_tile<rows.value>(group, lanes, to, x + row * kInputFloats, bias_for(group, task),
                                        task.y + row * task.y_stride, task.y_stride, ahead);
        });
      }
      group = stop;
    }
  }

  static void multiply(const LinearTask& task) {
    // Rows whose sums stay in the first-level cache. After a long group it does not matter.
    constexpr int kRun = Weights::kGroup > kInt8Group ? 384 : 96;
    if (task.rows <= 2 * kTileRows) return multiply_panel<IntegerTiles>(task);
    const int tiles = divide_up(task.rows, kTileRows), runs = divide_up(task.rows, kRun);
    const size_t fetches = size_t(tiles) * kSlices * divide_up(task.depth, 2 * Weights::kStepInputs);
    Lookahead ahead{(uintptr_t)task.next_panel, (task.panel_bytes + fetches - 1) / fetches};
    for (int run = 0; run < runs; ++run) {
      const int first = tiles * run / runs * kTileRows,
                end = smaller(tiles * (run + 1) / runs * kTileRows, task.rows);
      multiply_unpacked(task, first, end - first, ahead);
    }
  }
};

}  // namespace
}  // namespace headrace
