// The formats that AMX multiplies.
#include "amx_integers.h"
#include "bfloat16_inputs.h"

namespace headrace {
namespace {

// One tile of rows, or two. The sums start from the bias, and go straight to `y`.
template <bool Two>
void bfloat16_rows(const LinearTask& task, int row, Lookahead& ahead) {
  constexpr size_t kLineBytes = 4 * kPanelColumns, kInputBytes = 4 * kGroupPairs;
  load_tile<kSums0>(task.bias, 0), load_tile<kSums1>(task.bias + kHalfPanel, 0);
  if (Two) load_tile<kSums2>(task.bias, 0), load_tile<kSums3>(task.bias + kHalfPanel, 0);
  for (int pair = 0; 2 * pair < task.depth; pair += kAmxRows) {
    const float* x =
        task.x + pair / kGroupPairs * task.x_stride + row * kGroupPairs + pair % kGroupPairs;
    load_tile<kInputs0>(x, kInputBytes);
    load_tile<kWeights0>(task.panel + pair * kLineBytes, kLineBytes);
    HEADRACE_TILE_PRODUCT(tdpbf16ps, kSums0, kInputs0, kWeights0);
    load_tile<kWeights1>(task.panel + pair * kLineBytes + kAmxRowBytes, kLineBytes);
    HEADRACE_TILE_PRODUCT(tdpbf16ps, kSums1, kInputs0, kWeights1);
    if constexpr (Two) {
      load_tile<kInputs1>(x + kAmxRows * kGroupPairs, kInputBytes);
      HEADRACE_TILE_PRODUCT(tdpbf16ps, kSums2, kInputs1, kWeights0);
      HEADRACE_TILE_PRODUCT(tdpbf16ps, kSums3, kInputs1, kWeights1);
    }
    for (int line = 0; line < 2 * kAmxRows; ++line) ahead.fetch();
  }
  float* y = task.y + row * task.y_stride;
  const size_t stride = task.y_stride * sizeof(float);
  store_tile<kSums0>(y, stride), store_tile<kSums1>(y + kHalfPanel, stride);
  y += Two * kAmxRows * task.y_stride;
  if (Two) store_tile<kSums2>(y, stride), store_tile<kSums3>(y + kHalfPanel, stride);
}

// Tiles round their sums otherwise than vectors do, so they take any number of rows.
void multiply_bfloat16(const LinearTask& task) {
  const int passes = divide_up(task.rows, 2 * kAmxRows);
  Lookahead ahead{passes > 1 ? (uintptr_t)task.next_panel : (uintptr_t)task.panel + kStreamAhead,
                  (kCacheLine + passes - 1) / passes};
  int row = 0;
  if (task.rows >= kAmxRows) {
    const TileShapes shapes(kAmxRows, kAmxRowBytes);
    for (; row + 2 * kAmxRows <= task.rows; row += 2 * kAmxRows) bfloat16_rows<true>(task, row, ahead);
    for (; row + kAmxRows <= task.rows; row += kAmxRows) bfloat16_rows<false>(task, row, ahead);
  }
  if (row == task.rows) return;
  const TileShapes shapes(task.rows - row, kAmxRowBytes);
  bfloat16_rows<false>(task, row, ahead);
}

constexpr Format in_words(const char* name, const Layout& layout) {
  return integer_format<SplitInt12>(name, layout, multiply_on_tiles<SplitInt12, WordTiles>);
}

template <class Plain, bool Mixes>
constexpr Format in_bytes(const char* name, const Layout& layout) {
  using Weights = AlignedBytes<Plain>;
  return integer_format<Weights, Mixes>(name, layout, multiply_on_tiles<Weights, ByteTiles<Weights>>);
}

const Format kOnTiles[] = {
    bfloat16_format(multiply_bfloat16),
    in_words("bfloat16_as_int12", layouts::bfloat16_as_int12),
    in_words("float16_as_int12", layouts::float16_as_int12),
    in_words("float32_as_int12", layouts::float32_as_int12),
    in_bytes<Int8Quads, true>("int8_rotated", layouts::uint8_quads),
    in_bytes<Int4, false>("int4", layouts::int4),
};

}  // namespace

namespace isa {
extern const Formats amx{kOnTiles, sizeof kOnTiles / sizeof(Format)};
}

}  // namespace headrace
