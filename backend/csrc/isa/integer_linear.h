// Matrix product on integer weights. Sums within a group are exact, and groups are added in order,
// so a row's result does not depend on its tile.
//
// int8 weights meet 16-bit inputs, which lose less than bytes and cannot saturate. int4 weights meet
// 8-bit inputs.
#pragma once

#include "integer_sums.h"
#include "panel.h"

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

template <int Slices>
HEADRACE_INLINE void load_scales(const char* line, int slice, Vec* scales) {
  HEADRACE_UNROLL
  for (int s = 0; s < Slices; ++s) load_bf16_slice(line, slice + s, scales[2 * s], scales[2 * s + 1]);
}

struct Int8Tiles {
  static constexpr int kTileRows = kLanes == 16 ? 8 : 6;

  template <int Rows, int Slices>
  __attribute__((noinline, flatten)) static void tile(const LinearTask& task, int row, int slice,
                                             Lookahead ahead) {
    const size_t stride = task.x_stride;
    const float* const x = task.x + row * stride;
    Vec totals[Rows][2 * Slices] = {};
    const float* pair = x + kInt8InputHeader;
    for (const char *line = task.panel, *end = line + task.panel_bytes; line != end;) {
      const char* const scale_line = line;
      line += kCacheLine;
      ahead.fetch();
      Ints sums[Rows][2 * Slices];
      each_vector<Rows, Slices>(slice, [&](int r, int v, int) { sums[r][v] = Ints{}; });
      _Pragma("GCC unroll 2")
      for (int step = 0; step < kInt8Group / 2; ++step, ++pair, line += kCacheLine) {
        ahead.fetch();
        fetch_near(line);
        Ints weights[2 * Slices];
        each_vector<1, Slices>(slice, [&](int, int v, int at) { weights[v] = load_widened(line + 2 * at); });
        each_vector<Rows, Slices>(slice, [&](int r, int v, int) {
          add_word_products(sums[r][v], weights[v], broadcast(pair + r * stride));
        });
      }
      Vec scales[2 * Slices];
      load_scales<Slices>(scale_line, slice, scales);
      each_vector<Rows, Slices>(slice, [&](int r, int v, int) {
        totals[r][v] = multiply_add(__builtin_convertvector(sums[r][v], Vec), scales[v], totals[r][v]);
      });
    }
    each_vector<Rows, Slices>(slice, [&](int r, int v, int at) {
      store(task.y + (row + r) * task.y_stride + at,
            multiply_add(totals[r][v], splat(x[r * stride]), load(task.bias + at)));
    });
  }
};

struct Int4Tiles {
  static constexpr int kTileRows = kLanes == 16 ? 8 : 5;

  template <int Rows, int Slices>
  __attribute__((noinline, flatten)) static void tile(const LinearTask& task, int row, int slice,
                                             Lookahead ahead) {
    const size_t stride = task.x_stride;
    Vec totals[Rows][2 * Slices];
    each_vector<Rows, Slices>(slice, [&](int r, int v, int at) { totals[r][v] = load(task.bias + at); });
    const float* group = task.x + row * stride;
    for (const char *line = task.panel, *end = line + task.panel_bytes; line != end;) {
      const auto inputs = [&](int r) { return reinterpret_cast<const Int4Inputs*>(group + r * stride); };
      const char* const scale_line = line;
      line += kCacheLine;
      ahead.fetch();
      ByteSums sums[Rows][2 * Slices];
      each_vector<Rows, Slices>(slice, [&](int r, int v, int) {
        sums[r][v] = (ByteSums)broadcast(&inputs(r)->offset);
      });
      HEADRACE_UNROLL
      for (int quad = 0; quad < kInt4Group / 4; ++quad, line += quad % 2 ? 0 : 2 * kCacheLine) {
        ahead.fetch();
        Bits weights[2 * Slices];
        each_vector<1, Slices>(slice, [&](int, int v, int at) {
          weights[v] = load<Bits>(line + 4 * at) >> (quad % 2 * 4) & 0x0f0f0f0f;
        });
        each_vector<Rows, Slices>(slice, [&](int r, int v, int) {
          add_byte_products(sums[r][v], weights[v], broadcast(inputs(r)->codes + 4 * quad));
        });
      }
      Vec scales[2 * Slices];
      load_scales<Slices>(scale_line, slice, scales);
      each_vector<Rows, Slices>(slice, [&](int r, int v, int) {
        const Vec sum = __builtin_convertvector(total_of(sums[r][v]), Vec);
        totals[r][v] = multiply_add(sum, scales[v] * inputs(r)->scale, totals[r][v]);
      });
      group += sizeof(Int4Inputs) / sizeof(float);
    }
    each_vector<Rows, Slices>(slice, [&](int r, int v, int at) {
      store(task.y + (row + r) * task.y_stride + at, totals[r][v]);
    });
  }
};

}  // namespace
}  // namespace headrace
