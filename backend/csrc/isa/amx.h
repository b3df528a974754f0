// The AMX instructions. They are written out because the compilers' own forms do not say that they
// read memory, and so may be moved before the stores that they need.
#pragma once

#include "vec.h"

namespace headrace {
namespace {

constexpr int kAmxRows = 16, kAmxRowBytes = 64;
// The eight tile registers, by what they hold.
enum Tile { kSums0, kSums1, kSums2, kSums3, kInputs0, kInputs1, kWeights0, kWeights1 };

// Gives this thread's tiles their shapes for as long as it lives. Other libraries set their own.
class TileShapes {
 public:
  // A product takes `depth_bytes` from each of `rows` rows of inputs.
  TileShapes(int rows, int depth_bytes) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int tile = kSums0; tile <= kWeights1; ++tile) {
      shapes.row_bytes[tile] = tile == kInputs0 || tile == kInputs1 ? depth_bytes : kAmxRowBytes;
      shapes.rows[tile] = tile >= kWeights0 ? depth_bytes / 4 : rows;
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~TileShapes() { asm volatile("tilerelease"); }
  TileShapes(const TileShapes&) = delete;
};

template <Tile To>
HEADRACE_INLINE void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
}

template <Tile From>
HEADRACE_INLINE void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(From) : "memory");
}

template <Tile Each>
HEADRACE_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Each));
}

// Adds the product of `inputs` and `weights` to `sums`. In `tdpbsud`, say, the s and the u mean that
// the inputs' bytes are signed and the weights' unsigned.
#define HEADRACE_TILE_PRODUCT(instruction, sums, inputs, weights) \
  asm volatile(#instruction " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(inputs), "i"(weights))

}  // namespace
}  // namespace headrace
