// Matrix product on packed weights. Each output is one running sum over the depth, in order.
#pragma once

#include "../kernels.h"
#include "vec.h"

namespace headrace {
namespace {

// A slice is two vectors of a panel's columns: some from its left half, the same from its right.
constexpr int kHalfPanel = kPanelColumns / 2;
constexpr int kSlices = kHalfPanel / kLanes;
constexpr int kTileRows = kAccumulators / 2;
constexpr size_t kStreamAhead = 3072;

template <WeightType Type>
constexpr size_t kLineBytes = kPanelColumns * (Type == WeightType::f32 ? 4 : 2);

template <WeightType Type>
HEADRACE_INLINE void load_slice(const char* line, int slice, Vec& left, Vec& right) {
  if constexpr (Type == WeightType::bf16) {
    const Bits pairs = load<Bits>(line + slice * kLanes * 4);
    left = (Vec)(pairs << 16);
    right = (Vec)(pairs & 0xffff0000);
  } else if constexpr (Type == WeightType::f16) {
    left = load_f16(line + slice * kLanes * 2);
    right = load_f16(line + (kHalfPanel + slice * kLanes) * 2);
  } else {
    left = load(line + slice * kLanes * 4);
    right = load(line + (kHalfPanel + slice * kLanes) * 4);
  }
}

// Weights to request from memory while a tile computes: `step` bytes for each line it uses.
struct Lookahead {
  uintptr_t next;
  size_t step;
};

template <WeightType Type, int Rows, int Slices>
__attribute__((noinline)) void linear_tile(const LinearTask& task, int row, int slice,
                                           Lookahead ahead) {
  Vec sums[Rows][Slices][2];
  const int column = slice * kLanes;
  HEADRACE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HEADRACE_UNROLL
    for (int s = 0; s < Slices; ++s) {
      sums[r][s][0] = load(task.bias + column + s * kLanes);
      sums[r][s][1] = load(task.bias + column + s * kLanes + kHalfPanel);
    }
  }
  const size_t stride = task.x_stride;
  const float* x = task.x + row * stride;
  const char* line = task.panel;
  for (const float* end = x + task.depth; x != end; ++x, line += kLineBytes<Type>) {
    __builtin_prefetch((const void*)ahead.next, 0, 2);
    if constexpr (Type == WeightType::f32) __builtin_prefetch((const void*)(ahead.next + 64), 0, 2);
    ahead.next += ahead.step;
    HEADRACE_UNROLL
    for (int s = 0; s < Slices; ++s) {
      Vec left, right;
      load_slice<Type>(line, slice + s, left, right);
      HEADRACE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec input = splat(x[r * stride]);
        sums[r][s][0] = multiply_add(input, left, sums[r][s][0]);
        sums[r][s][1] = multiply_add(input, right, sums[r][s][1]);
      }
    }
  }
  HEADRACE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    float* y = task.y + (row + r) * task.y_stride + column;
    HEADRACE_UNROLL
    for (int s = 0; s < Slices; ++s) {
      store(y + s * kLanes, sums[r][s][0]);
      store(y + s * kLanes + kHalfPanel, sums[r][s][1]);
    }
  }
}

template <WeightType Type>
void linear_panel(const LinearTask& task) {
  constexpr int kOnePassRows = kTileRows / kSlices - (kSlices > 1 && kTileRows > kSlices * 2);
  const uintptr_t panel = (uintptr_t)task.panel;
  if (task.rows <= kOnePassRows) {
    // Bound by memory: read the panel once, as a stream.
    return with_count<kOnePassRows>(task.rows, [&](auto rows) {
      linear_tile<Type, rows.value, kSlices>(task, 0, 0, {panel + kStreamAhead, kLineBytes<Type>});
    });
  }
  // Bound by arithmetic: the passes over this panel share out the fetching of the next.
  const int tiles = (task.rows + kTileRows - 1) / kTileRows;
  const int passes = tiles * kSlices;
  Lookahead ahead{panel + task.depth * kLineBytes<Type>, (kLineBytes<Type> + passes - 1) / passes};
  for (int tile = 0; tile < tiles; ++tile) {
    const int first = task.rows * tile / tiles;
    with_count<kTileRows>(task.rows * (tile + 1) / tiles - first, [&](auto rows) {
      for (int slice = 0; slice < kSlices; ++slice) {
        linear_tile<Type, rows.value, 1>(task, first, slice, ahead);
        ahead.next += ahead.step * task.depth;
      }
    });
  }
}

void linear(const LinearTask& task) {
  switch (task.type) {
    case WeightType::f32: return linear_panel<WeightType::f32>(task);
    case WeightType::f16: return linear_panel<WeightType::f16>(task);
    case WeightType::bf16: return linear_panel<WeightType::bf16>(task);
  }
}

}  // namespace
}  // namespace headrace
