// The two thin products of a LoRA update, on the rows that have its adapter. Each output is one
// sum in one order, whichever rows are beside it.
#pragma once

#include "panel.h"

namespace headrace {
namespace {

template <class Weight>
HEADRACE_INLINE Vec load_weights(const Weight* from) {
  return sizeof(Weight) == 2 ? load_f16(from) : load(from);
}

template <class Weight, int Rows>
HEADRACE_INLINE void shrink_tile(const LowRankTask& task, int first, int rank) {
  const size_t padded = round_up(task.width, kMaxLanes);
  const Weight* weights = reinterpret_cast<const Weight*>(task.weights) + rank * padded;
  Vec sums[Rows][kRankUnit] = {};
  const float* x[Rows];
  for (int r = 0; r < Rows; ++r)
    x[r] = task.wide + (task.rows[first + r] - task.first_row) * task.stride;
  const auto add = [&](const Weight* run, auto input) __attribute__((always_inline)) {
    Vec inputs[Rows];
    HEADRACE_UNROLL
    for (int r = 0; r < Rows; ++r) inputs[r] = input(x[r]);
    HEADRACE_UNROLL
    for (int k = 0; k < kRankUnit; ++k) {
      const Vec weight = load_weights(run + k * kMaxLanes);
      HEADRACE_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][k] = multiply_add(inputs[r], weight, sums[r][k]);
    }
  };
  const auto run_at = [&](size_t at) {
    return weights + at / kMaxLanes * kMaxLanes * kRankUnit + at % kMaxLanes;
  };
  size_t at = 0;
  for (; at + kLanes <= size_t(task.width); at += kLanes) {
    const uintptr_t ahead = uintptr_t(weights + at * kRankUnit) + kStreamAhead;
    for (size_t used = 0; used < kLanes * kRankUnit * sizeof(Weight); used += kCacheLine) {
      Lookahead{ahead + used, 0}.fetch();
    }
    add(run_at(at), [&](const float* row) { return load(row + at); });
  }
  if (at < size_t(task.width)) {
    add(run_at(at), [&](const float* row) { return load_up_to(row + at, task.width - int(at), 0); });
  }
  HEADRACE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HEADRACE_UNROLL
    for (int k = 0; k < kRankUnit; ++k) {
      task.thin[(first + r) * task.thin_stride + rank + k] = sum_of(sums[r][k]) * task.scale;
    }
  }
}

template <class Weight>
void shrink(const LowRankTask& task) {
  constexpr int kRows = kAccumulators / kRankUnit;
  for (int first = 0; first < task.count; first += kRows) {
    with_count<kRows>(task.count - first, [&](auto rows) {
      for (int rank = 0; rank < task.rank; rank += kRankUnit) {
        shrink_tile<Weight, rows.value>(task, first, rank);
      }
    });
  }
}

template <class Weight, int Rows>
HEADRACE_INLINE void expand_tile(const LowRankTask& task, int first) {
  constexpr int kWide = kPanelColumns / kLanes;
  const auto* line = reinterpret_cast<const Weight*>(task.weights);
  const float* thin = task.thin + first * task.thin_stride;
  Vec sums[Rows][kWide];
  float* y[Rows];
  HEADRACE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    y[r] = task.wide + (task.rows[first + r] - task.first_row) * task.stride;
    HEADRACE_UNROLL
    for (int v = 0; v < kWide; ++v) sums[r][v] = load(y[r] + v * kLanes);
  }
  for (int k = 0; k < task.rank; ++k, line += kPanelColumns) {
    HEADRACE_UNROLL
    for (int v = 0; v < kWide; ++v) {
      const Vec weight = load_weights(line + v * kLanes);
      HEADRACE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        sums[r][v] = multiply_add(splat(thin[r * task.thin_stride + k]), weight, sums[r][v]);
      }
    }
  }
  HEADRACE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HEADRACE_UNROLL
    for (int v = 0; v < kWide; ++v) store(y[r] + v * kLanes, sums[r][v]);
  }
}

template <class Weight>
void expand(const LowRankTask& task) {
  constexpr int kRows = smaller(6, kAccumulators * kLanes / kPanelColumns);
  for (int first = 0; first < task.count; first += kRows) {
    with_count<kRows>(task.count - first,
                      [&](auto rows) { expand_tile<Weight, rows.value>(task, first); });
  }
}

}  // namespace
}  // namespace headrace
