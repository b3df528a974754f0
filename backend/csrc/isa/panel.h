// How a panel's rows and columns are cut into tiles that fit the registers, in any weight format.
#pragma once

#include "../kernels.h"
#include "vec.h"

namespace headrace {
namespace {

// A slice is two vectors of a panel's columns: some from its left half, the same from its right.
constexpr int kHalfPanel = kPanelColumns / 2;
constexpr int kSlices = kHalfPanel / kLanes;
constexpr size_t kCacheLine = 64;
constexpr size_t kStreamAhead = 4096;  // bytes; enough to cover memory's latency under load

HEADRACE_INLINE void load_bf16_slice(const char* line, int slice, Vec& left, Vec& right) {
  const Bits pairs = load<Bits>(line + slice * kLanes * 4);
  left = (Vec)(pairs << 16);
  right = (Vec)(pairs & 0xffff0000);
}

// Weights to request from memory while a tile computes: `step` bytes for each cache line it uses.
struct Lookahead {
  uintptr_t next;
  size_t step;

  HEADRACE_INLINE void fetch() {
    __builtin_prefetch((const void*)next, 0, 2);
    next += step;
  }
};

// Before each tile. More lines at a time would keep the tile's own loads waiting.
HEADRACE_INLINE void fetch_some(Prefetches* wanted) {
  constexpr int kLines = 10;
  for (int left = kLines; wanted && left > 0 && wanted->done < wanted->count;) {
    auto& [next, end] = wanted->ranges[wanted->done];
    for (; left > 0 && next < end; --left, next += kCacheLine) __builtin_prefetch(next, 0, 2);
    wanted->done += next >= end;
  }
}

// Wide vectors use lines up faster than the processor moves them to its first cache by itself.
HEADRACE_INLINE void fetch_near(const char* line) {
  if constexpr (kLanes == 16) __builtin_prefetch((const void*)((uintptr_t)line + 512), 0, 3);
}

// Tiles have `kTileRows`, and `tile<Rows, Slices>(task, row, slice, lookahead)`.
template <class Tiles>
void multiply_panel(const LinearTask& task) {
  constexpr int kTileRows = Tiles::kTileRows;
  constexpr int kOnePassRows = kTileRows / kSlices - (kSlices > 1 && kTileRows > kSlices * 2);
  const uintptr_t panel = (uintptr_t)task.panel;
  if (task.rows <= kOnePassRows) {
    // Bound by memory: read the panel once, as a stream.
    return with_count<kOnePassRows>(task.rows, [&](auto rows) {
      Tiles::template tile<rows.value, kSlices>(task, 0, 0, {panel + kStreamAhead, kCacheLine});
    });
  }
  // Bound by arithmetic: the passes over this panel share out the fetching of the next.
  const int tiles = (task.rows + kTileRows - 1) / kTileRows;
  const int passes = tiles * kSlices;
  Lookahead ahead{(uintptr_t)task.next_panel, (kCacheLine + passes - 1) / passes};
  for (int tile = 0; tile < tiles; ++tile) {
    const int first = task.rows * tile / tiles;
    with_count<kTileRows>(task.rows * (tile + 1) / tiles - first, [&](auto rows) {
      for (int slice = 0; slice < kSlices; ++slice) {
        fetch_some(task.prefetches);
        Tiles::template tile<rows.value, 1>(task, first, slice, ahead);
        ahead.next += ahead.step * (task.panel_bytes / kCacheLine);
      }
    });
  }
}

}  // namespace
}  // namespace headrace
