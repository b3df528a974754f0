// Matrix product on integer weights. Sums within a group are exact, and groups are added in order,
// so a row's result does not depend on its tile, nor on how those sums are reached.
#pragma once

#include "integer_weights.h"
#include "panel.h"
#include "quantize.h"

namespace headrace {
namespace {

// Calls body(r, v, column) for each vector of a tile; v is twice its slice, plus 1 on the right.
template <int Rows, int Slices, class Body>
HEADRACE_INLINE void each_vector(int slice, Body body) {
  HEADRACE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HEADRACE_UNROLL
    for (int v = 0; v < 2 * Slices; ++v) body(r, v, (slice + v / 2) * kLanes + v % 2 * kHalfPanel);
  }
}

template <class Weights>
constexpr ptrdiff_t kGroupBytes =
    Weights::kGroup / (Weights::kSteps * Weights::kStepInputs) * Weights::kUnitBytes;

// One group of a panel, and some rows that it multiplies.
template <class Weights>
struct GroupTask {
  const char* scale_line;
  const char* stop;  // the last group of a panel may be short
  const typename Weights::Inputs* inputs;
  const float* bias;  // only for the first group; the others add to `y`
  float* y;
  size_t y_stride;
  Prefetches* prefetches;

  const char* first_unit() const { return scale_line + kScaleLineBytes; }
  GroupTask from(int row) const {
    return {scale_line, stop, inputs + row, bias, y + row * y_stride, y_stride, prefetches};
  }

  // Calls add(r, v, column, sum, factor) for each sum_at(r, v).
  template <int Rows, int Slices, class SumAt, class Add>
  HEADRACE_INLINE void scale(int slice, SumAt sum_at, Add add) const {
    Vec scales[2 * Slices];
    HEADRACE_UNROLL
    for (int s = 0; s < Slices; ++s) {
      load_bf16_slice(scale_line, slice + s, scales[2 * s], scales[2 * s + 1]);
    }
    each_vector<Rows, Slices>(slice, [&, inputs = inputs](int r, int v, int at) {
      add(r, v, at, __builtin_convertvector(sum_at(r, v), Vec), scales[v] * inputs[r].scale);
    });
  }

  // Scales each sum_at(r, v), and adds it to `y`.
  template <int Rows, int Slices, class SumAt>
  HEADRACE_INLINE void add(int slice, SumAt sum_at) const {
    float* row = y;
    scale<Rows, Slices>(slice, sum_at,
                        [&, bias = bias, stride = y_stride](int, int v, int at, Vec sum, Vec factor) {
                          store(row + at, multiply_add(sum, factor, load((bias ? bias : row) + at)));
                          if (v + 1 < 2 * Slices) return;
                          row += stride;
                          asm("" : "+r"(row));  // or the compiler keeps an address for each row
                        });
  }
};

template <class Weights, class Body>
HEADRACE_INLINE void each_group(const LinearTask task, int row, Body body) {
  const float* x = task.x;
  for (const char *at = task.panel, *end = at + task.panel_bytes; at != end; x += task.x_stride) {
    const char* stop = at + smaller<ptrdiff_t>(kScaleLineBytes + kGroupBytes<Weights>, end - at);
    body(GroupTask<Weights>{at, stop, reinterpret_cast<const typename Weights::Inputs*>(x) + row,
                            at == task.panel ? task.bias : nullptr, task.y + row * task.y_stride,
                            task.y_stride, task.prefetches});
    at = stop;
  }
}

// Takes the weights from `unit` to `stop` as a `Reader` does. It calls fetch(unit, step) as it goes,
// and at the end use(sum_at).
template <class Reader, int Rows, int Slices, class Weights, class Fetch, class Use>
HEADRACE_INLINE void add_products(const GroupTask<Weights>& task, const char* unit, const char* stop,
                                  int slice, Fetch fetch, Use use) {
  const auto* inputs = task.inputs;
  typename Weights::Sums sums[Rows][2 * Slices];
  each_vector<Rows, Slices>(slice, [&](int r, int v, int) {
    sums[r][v] = (typename Weights::Sums)(Weights::kZero ? broadcast(&inputs[r].offset) : Ints{});
  });
  const char* codes = reinterpret_cast<const char*>(inputs->codes);
#pragma GCC unroll 1
  do {
    HEADRACE_UNROLL
    for (int step = 0; step < Reader::kSteps; ++step) {
      fetch(unit, step);
      Ints weights[2 * Slices];
      each_vector<1, Slices>(slice,
                             [&](int, int v, int at) { weights[v] = Reader::read(unit, step, at); });
      each_vector<Rows, Slices>(slice, [&](int r, int v, int) {
        Weights::add(sums[r][v], weights[v], broadcast(codes + r * sizeof *inputs + 4 * step));
      });
    }
    unit += Reader::kUnitBytes, codes += 4 * Reader::kSteps;
  } while (unit != stop);
  use([&](int r, int v) { return total_of(sums[r][v]); });
}

// For few rows: weights are unpacked in registers, as they stream by.
template <class Weights>
struct StreamedTiles {
  static constexpr int kTileRows = Weights::kTileRows;

  template <int Rows, int Slices>
  __attribute__((noinline, flatten)) static void tile(const LinearTask& task, int row, int slice,
                                                      Lookahead ahead) {
    const auto fetch = [&](const char* unit, int step) {
      constexpr int kLines = Weights::kUnitBytes / kCacheLine, kSteps = Weights::kSteps;
      HEADRACE_UNROLL
      for (int line = kLines * step / kSteps; line < kLines * (step + 1) / kSteps; ++line) {
        ahead.fetch();
        fetch_near(unit + line * kCacheLine);
      }
    };
    // Where there are registers to spare, the results stay there from group to group.
    constexpr bool kStay = 4 * Rows * Slices <= kAccumulators;
    Vec results[Rows][2 * Slices];
    each_vector<Rows, Slices>(slice,
                              [&](int r, int v, int at) { results[r][v] = load(task.bias + at); });
    each_group<Weights>(task, row, [&](const GroupTask<Weights>& group) {
      ahead.fetch();
      add_products<Weights, Rows, Slices>(
          group, group.first_unit(), group.stop, slice, fetch, [&](auto sum_at) {
            if constexpr (!kStay) return group.template add<Rows, Slices>(slice, sum_at);
            group.template scale<Rows, Slices>(
                slice, sum_at, [&](int r, int v, int, Vec sum, Vec factor) {
                  results[r][v] = multiply_add(sum, factor, results[r][v]);
                });
          });
    });
    if constexpr (!kStay) return;
    each_vector<Rows, Slices>(slice, [&, y = task.y, stride = task.y_stride](int r, int v, int at) {
      store(y + (row + r) * stride + at, results[r][v]);
    });
  }
};

// For many rows: a group is unpacked once and stays in the first-level cache, while they pass by it.
template <class Weights>
struct UnpackedGroup {
  static constexpr int kTileRows = Weights::kTileRows, kFewRows = 2 * kTileRows;
  static constexpr int kInputsAFetch = 2 * Weights::kStepInputs;
  static constexpr int kSteps = 4, kLineBytes = 4 * kPanelColumns, kUnitBytes = kSteps * kLineBytes;

  alignas(64) char lanes[Weights::kGroup / Weights::kStepInputs * kLineBytes];
  const char* stop;

  HEADRACE_INLINE explicit UnpackedGroup(const GroupTask<Weights>& task) {
    char* to = lanes;
    for (const char *unit = task.first_unit(), *end = task.stop; unit != end;
         unit += Weights::kUnitBytes) {
      HEADRACE_UNROLL
      for (int step = 0; step < Weights::kSteps; ++step) {
        HEADRACE_UNROLL
        for (int column = 0; column < kPanelColumns; column += kLanes, to += sizeof(Ints)) {
          store(reinterpret_cast<float*>(to), (Vec)Weights::read(unit, step, column));
        }
      }
    }
    stop = to;
  }

  static HEADRACE_INLINE Ints read(const char* unit, int step, int column) {
    return load<Ints>(unit + step * kLineBytes + column * 4);
  }

  template <int Rows>
  __attribute__((noinline, flatten)) uintptr_t tile(const GroupTask<Weights>& task,
                                                    Lookahead ahead) const {
    for (int slice = 0; slice < kSlices; ++slice) {
      fetch_some(task.prefetches);
      const auto fetch = [&](const char*, int step) {
        if (step % 2 == 0) ahead.fetch();
      };
      add_products<UnpackedGroup, Rows, 1>(task, lanes, stop, slice, fetch, [&](auto sum_at) {
        task.template add<Rows, 1>(slice, sum_at);
      });
    }
    return ahead.next;
  }

  HEADRACE_INLINE void multiply(const GroupTask<Weights>& task, int count, Lookahead& ahead) const {
    for (int row = 0; row < count; row += kTileRows) {
      with_count<kTileRows>(count - row,
                            [&](auto rows) { ahead.next = tile<rows.value>(task.from(row), ahead); });
    }
  }
};

// `Group` is like an UnpackedGroup.
template <class Weights, class Group = UnpackedGroup<Weights>>
void multiply_integers(const LinearTask& task) {
  if (task.rows <= Group::kFewRows) return multiply_panel<StreamedTiles<Weights>>(task);
  // Rows whose sums stay in the first-level cache. After a long group it does not matter.
  constexpr int kRun = Weights::kGroup > kInt8Group ? 384 : 96, kTileRows = Group::kTileRows;
  const int tiles = divide_up(task.rows, kTileRows), runs = divide_up(task.rows, kRun);
  const size_t fetches = size_t(tiles) * kSlices * divide_up(task.depth, Group::kInputsAFetch);
  Lookahead ahead{(uintptr_t)task.next_panel, (task.panel_bytes + fetches - 1) / fetches};
  for (int run = 0; run < runs; ++run) {
    const int first = tiles * run / runs * kTileRows;
    const int end = smaller(tiles * (run + 1) / runs * kTileRows, task.rows);
    each_group<Weights>(task, first, [&](const GroupTask<Weights>& group) {
      Group(group).multiply(group, end - first, ahead);
    });
  }
}

template <class Weights>
void multiply_on_vectors(const LinearTask& task) {
  if constexpr (Weights::kAlwaysStreams) {
    multiply_panel<StreamedTiles<Weights>>(task);
  } else {
    multiply_integers<Weights>(task);
  }
}

template <class Weights, bool Mixes = false>
constexpr Format integer_format(const char* name, const Layout& layout,
                                void (*multiply)(const LinearTask&) = multiply_on_vectors<Weights>) {
  constexpr int kInputFloats = sizeof(typename Weights::Inputs) / sizeof(float);
  Format format{name, layout, multiply, prepare_inputs<Weights, Mixes>, Weights::kGroup, kInputFloats};
  if constexpr (Weights::kGroup == kInt8Group)
    format.quantize = quantize_weights<kInt8Group, 127, int8_scales>;
  if constexpr (Weights::kGroup == kInt4Group)
    format.quantize = quantize_weights<kInt4Group, 7, int4_scales, -8>;
  if constexpr (Mixes) format.mix = mix_groups;
  return format;
}

}  // namespace
}  // namespace headrace
