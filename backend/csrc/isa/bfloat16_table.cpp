// Matrix product in AVX512-BF16: bfloat16 weights times inputs rounded to bfloat16, summed in
// float32. Each output is one running sum over pairs of inputs, in order.
#include "bfloat16_inputs.h"
#include "panel.h"

namespace headrace {
namespace {

struct PairedTiles {
  static constexpr int kTileRows = 12;
  static constexpr size_t kLineBytes = kPanelColumns * 4;

  template <int Rows, int Slices>
  __attribute__((noinline)) static void tile(const LinearTask& task, int row, int, Lookahead ahead) {
    static_assert(Slices == 1);
    Vec sums[Rows][2];
    HEADRACE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      sums[r][0] = load(task.bias);
      sums[r][1] = load(task.bias + kHalfPanel);
    }
    const float* group = task.x + row * kGroupPairs;
    const char* line = task.panel;
    for (int left = divide_up(task.depth, 2); left > 0; left -= kGroupPairs, group += task.x_stride) {
      for (const float *pairs = group, *end = pairs + smaller(left, kGroupPairs); pairs != end;
           ++pairs, line += kLineBytes) {
        ahead.fetch(), ahead.fetch();
        fetch_near(line), fetch_near(line + kCacheLine);
        const auto low = load<__m512bh>(line), high = load<__m512bh>(line + kCacheLine);
        HEADRACE_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const auto inputs = (__m512bh)_mm512_set1_epi32(load<int32_t>(pairs + r * kGroupPairs));
          sums[r][0] = _mm512_dpbf16_ps(sums[r][0], inputs, low);
          sums[r][1] = _mm512_dpbf16_ps(sums[r][1], inputs, high);
        }
      }
    }
    HEADRACE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      float* y = task.y + (row + r) * task.y_stride;
      store(y, sums[r][0]);
      store(y + kHalfPanel, sums[r][1]);
    }
  }
};

}  // namespace

namespace isa {
const Format kPairs = bfloat16_format(multiply_panel<PairedTiles>);
extern const Formats avx512_bf16{&kPairs, 1};
}  // namespace isa

}  // namespace headrace
