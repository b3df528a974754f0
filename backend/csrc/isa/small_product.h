// A product of two small matrices of floats that lie as they are, with no packing.
#pragma once

#include <cstddef>

#include "vec.h"

namespace headrace {
namespace {

// The number of row r at depth i is at[r * row + i * step].
struct Factors {
  const float* at;
  size_t row, step;
};

// A line of `width` floats, in whole vectors, for each depth.
struct Lines {
  const float* at;
  size_t stride;
  int depth, width;
};

template <int Rows, int Vectors, class Start>
HEADRACE_INLINE void small_tile(Factors factors, Lines lines, int row, int column, float* out,
                                size_t stride, Start start) {
  Vec sums[Rows][Vectors];
  HEADRACE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HEADRACE_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = start(row + r, column + v * kLanes);
  }
  const float *factor = factors.at + row * factors.row, *line = lines.at + column;
  for (int i = 0; i < lines.depth; ++i, factor += factors.step, line += lines.stride) {
    Vec parts[Vectors];
    HEADRACE_UNROLL
    for (int v = 0; v < Vectors; ++v) parts[v] = load(line + v * kLanes);
    HEADRACE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec times = splat(factor[r * factors.row]);
      HEADRACE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(times, parts[v], sums[r][v]);
    }
  }
  HEADRACE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HEADRACE_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + (row + r) * stride + column + v * kLanes, sums[r][v]);
  }
}

// Each output is one running sum in order of depth, which begins at start(row, column).
template <class Start>
__attribute__((noinline, flatten)) void small_product(int rows, Factors factors, Lines lines,
                                                      float* out, size_t stride, Start start) {
  constexpr int kTileVectors = 3, kTileRows = kAccumulators / kTileVectors;
  for (int column = 0; column < lines.width; column += kTileVectors * kLanes) {
    with_count<kTileVectors>((lines.width - column) / kLanes, [&](auto vectors) {
      for (int row = 0; row < rows; row += kTileRows) {
        with_count<kTileRows>(rows - row, [&](auto count) {
          small_tile<count.value, decltype(vectors)::value>(factors, lines, row, column, out, stride,
                                                            start);
        });
      }
    });
  }
}

struct FromZero {
  HEADRACE_INLINE Vec operator()(int, int) const { return Vec{}; }
};

}  // namespace
}  // namespace headrace
