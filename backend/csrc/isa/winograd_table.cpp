// The 12-bit product for processors that can add vectors twice as fast as they multiply them.
//
// By Winograd's identity, (a + y)(b + x) = ax + by + ab + xy gives two products for one, once ab is
// known for the column and xy for the row. Half of the inputs go that way, which keeps the adders as
// busy as the multipliers. Sums wrap, and so end with exactly the plain product's bits.
#include "integer_linear.h"

namespace headrace {
namespace {

HEADRACE_INLINE Ints word_sums(Ints a, Ints b) {
  using Wrapping = uint16_t __attribute__((vector_size(sizeof(Ints))));
  return (Ints)((Wrapping)a + (Wrapping)b);
}

// Of a unit's four steps, the first two are a pair.
struct PairedInt12 : Int12 {
  static HEADRACE_INLINE void complete(Inputs& inputs, int count) {
    Ints sums{};
    for (int i = 0; i < count; i += 2 * kLanes) {
      const Ints codes = load<Ints>(inputs.codes + i);
      add_word_products(sums, lane_numbers() % kSteps == 0 ? codes : 0,
                        (Ints)partners_of<1>((Vec)codes));
    }
    inputs.offset = int32_t(sum_of((Bits)sums));
  }
};

struct PairedGroup : UnpackedGroup<PairedInt12> {
  using Task = GroupTask<PairedInt12>;
  static constexpr int kTileRows = 8, kFewRows = 15;
  static_assert(kSlices == 1);

  Ints offsets[2];

  HEADRACE_INLINE explicit PairedGroup(const Task& task) : UnpackedGroup(task) {
    Ints sums[2] = {};
    for (const char* unit = lanes; unit != stop; unit += kUnitBytes) {
      each_vector<1, 1>(0, [&](int, int v, int at) {
        add_word_products(sums[v], read(unit, 0, at), read(unit, 1, at));
      });
    }
    offsets[0] = sums[0], offsets[1] = sums[1];
  }

  template <int Rows>
  __attribute__((noinline, flatten)) uintptr_t tile(const Task& task, Lookahead ahead) const {
    const auto* inputs = task.inputs;
    Ints sums[Rows][2];
    each_vector<Rows, 1>(0, [&](int r, int v, int) {
      sums[r][v] = (Ints)(-(Bits)offsets[v] - (Bits)broadcast(&inputs[r].offset));
    });
    const char *unit = lanes, *end = stop, *codes = reinterpret_cast<const char*>(inputs->codes);
    const auto input = [&](int r, int step) {
      return broadcast(codes + r * sizeof *inputs + 4 * step);
    };
#pragma GCC unroll 1
    do {
      ahead.fetch(), ahead.fetch();
      each_vector<Rows, 1>(0, [&](int r, int v, int at) {
        add_word_products(sums[r][v], word_sums(read(unit, 0, at), input(r, 1)),
                          word_sums(read(unit, 1, at), input(r, 0)));
      });
      HEADRACE_UNROLL
      for (int step = 2; step < kSteps; ++step) {
        each_vector<Rows, 1>(0, [&](int r, int v, int at) {
          add_word_products(sums[r][v], read(unit, step, at), input(r, step));
        });
      }
      unit += kUnitBytes, codes += 4 * kSteps;
    } while (unit != end);
    task.add<Rows, 1>(0, [&](int r, int v) { return sums[r][v]; });
    return ahead.next;
  }

  HEADRACE_INLINE void multiply(const Task& task, int count, Lookahead& ahead) const {
    for (int row = 0; row < count; row += kTileRows) {
      fetch_some(task.prefetches);
      with_count<kTileRows>(count - row,
                            [&](auto rows) { ahead.next = tile<rows.value>(task.from(row), ahead); });
    }
  }
};

constexpr Format paired(const char* name, const Layout& layout) {
  return integer_format<PairedInt12>(name, layout, multiply_integers<PairedInt12, PairedGroup>);
}

const Format kPaired[] = {paired("bfloat16_as_int12", layouts::bfloat16_as_int12),
                          paired("float16_as_int12", layouts::float16_as_int12),
                          paired("float32_as_int12", layouts::float32_as_int12)};

}  // namespace

namespace isa {
extern const Formats winograd{kPaired, sizeof kPaired / sizeof(Format)};
}

}  // namespace headrace
