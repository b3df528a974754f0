// Matrix product on float weights. Each output is one running sum over the depth, in order.
#pragma once

#include "panel.h"

namespace headrace {
namespace {

template <Float Type>
struct FloatTiles {
  // AVX-512 has registers for 12, but so many streams of long rows outrun the cache.
  static constexpr int kTileRows = kLanes == 16 ? 8 : kAccumulators / 2;
  static constexpr size_t kLineBytes = kPanelColumns * (Type == Float::f32 ? 4 : 2);

  static HEADRACE_INLINE void load_slice(const char* line, int slice, Vec& left, Vec& right) {
    if constexpr (Type == Float::bf16) {
      load_bf16_slice(line, slice, left, right);
    } else if constexpr (Type == Float::f16) {
      left = load_f16(line + slice * kLanes * 2);
      right = load_f16(line + (kHalfPanel + slice * kLanes) * 2);
    } else {
      left = load(line + slice * kLanes * 4);
      right = load(line + (kHalfPanel + slice * kLanes) * 4);
    }
  }

  template <int Rows, int Slices>
  __attribute__((noinline)) static void tile(const LinearTask& task, int row, int slice,
                                             Lookahead ahead) {
    Vec sums[Rows][Slices][2];
    const int column = slice * kLanes;
    HEADRACE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float* bias = task.bias + (row + r) * task.bias_stride + column;
      HEADRACE_UNROLL
      for (int s = 0; s < Slices; ++s) {
        sums[r][s][0] = load(bias + s * kLanes);
        sums[r][s][1] = load(bias + s * kLanes + kHalfPanel);
      }
    }
    const size_t stride = task.x_stride;
    const float* x = task.x + row * stride;
    const char* line = task.panel;
#if defined(__AVX512F__)
#pragma GCC unroll 2
#endif
    for (const float* end = x + task.depth; x != end; ++x, line += kLineBytes) {
      for (size_t used = 0; used < kLineBytes; used += kCacheLine) ahead.fetch();
      fetch_near(line);
      HEADRACE_UNROLL
      for (int s = 0; s < Slices; ++s) {
        Vec left, right;
        load_slice(line, slice + s, left, right);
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
};

}  // namespace
}  // namespace headrace
