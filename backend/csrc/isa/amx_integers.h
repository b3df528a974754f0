// Integer products on AMX tiles. Their sums are exact, so few rows take the vector kernels instead,
// and get the same bits.
#pragma once

#include "amx.h"
#include "integer_linear.h"

namespace headrace {
namespace {

// Runs start(inputs, sums) for each 16 rows, and adds their total(sums, row, half) a turn later, so
// that the tiles and the vectors work at the same time.
template <class Sums, class Weights, class Start, class Total>
HEADRACE_INLINE void in_turns(const GroupTask<Weights>& task, int count, Lookahead& ahead, int fetches,
                              Start start, Total total) {
  alignas(64) Sums sums[2];
  const auto first_of = [&](int row) { return smaller(row, count - kAmxRows); };  // the last overlaps
  for (int row = 0, turn = 0; row < count + kAmxRows; row += kAmxRows, turn ^= 1) {
    if (row < count) start(task.inputs + first_of(row), sums[turn]);
    if (row == 0) continue;
    const int first = first_of(row - kAmxRows);
    for (int i = 0; i < fetches; ++i) ahead.fetch();
    for (int r = row - kAmxRows; r < smaller(row, count); ++r) {
      const Bits offset = (Bits)broadcast(&task.inputs[r].offset);
      task.from(r).template add<1, 1>(
          0, [&](int, int half) { return (Ints)(total(sums[turn ^ 1], r - first, half) + offset); });
    }
  }
}

// A tile's rows load fastest from the starts of cache lines.
template <class Weights>
struct AlignedBytes : Weights {
  struct alignas(64) Inputs {
    int8_t codes[Weights::kGroup];
    float scale;
    int32_t offset;
  };
  static void complete(Inputs&, int) {}
};

template <class Weights>
struct ByteTiles : UnpackedGroup<Weights> {
  using UnpackedGroup<Weights>::UnpackedGroup;
  static constexpr int kTileRows = kAmxRows, kFewRows = kAmxRows - 1, kInputsAFetch = 2;
  static constexpr int kDepthBytes = Weights::kGroup;

  HEADRACE_INLINE void multiply(const GroupTask<Weights>& task, int count, Lookahead& ahead) const {
    using Sums = Bits[2][kAmxRows];
    load_tile<kWeights0>(this->lanes, this->kLineBytes);
    load_tile<kWeights1>(this->lanes + kAmxRowBytes, this->kLineBytes);
    const auto start = [](const auto* inputs, Sums& sums) {
      load_tile<kInputs0>(inputs->codes, sizeof *inputs);
      zero_tile<kSums0>(), zero_tile<kSums1>();
      HEADRACE_TILE_PRODUCT(tdpbsud, kSums0, kInputs0, kWeights0);
      HEADRACE_TILE_PRODUCT(tdpbsud, kSums1, kInputs0, kWeights1);
      store_tile<kSums0>(sums[0], kAmxRowBytes), store_tile<kSums1>(sums[1], kAmxRowBytes);
    };
    in_turns<Sums>(task, count, ahead, Weights::kGroup / kInputsAFetch, start,
                   [](const Sums& sums, int row, int half) { return sums[half][row]; });
  }
};

// Tiles multiply only bytes, so a word is split into a signed high byte and an unsigned low one, and
// a product of words is four of bytes.
struct SplitInt12 : Int12 {
  struct alignas(64) Inputs {
    int16_t codes[kGroup];
    int8_t high[kGroup];
    uint8_t low[kGroup];
    float scale;
    int32_t offset;
  };

  static HEADRACE_INLINE void complete(Inputs& inputs, int count) {
    for (int i = 0; i < count; ++i) {
      inputs.high[i] = int8_t(inputs.codes[i] >> 8), inputs.low[i] = uint8_t(inputs.codes[i]);
    }
  }
};

struct WordTiles {
  static constexpr int kTileRows = kAmxRows, kFewRows = kAmxRows - 1, kInputsAFetch = 1;
  static constexpr int kDepthBytes = kAmxRowBytes;

  // By half of the panel, a line for each four inputs.
  Bits high[2][kInt12Group / 4], low[2][kInt12Group / 4];
  int lines = 0;

  HEADRACE_INLINE explicit WordTiles(const GroupTask<SplitInt12>& task) {
    int line = 0;
    for (const char* unit = task.first_unit(); unit != task.stop;
         unit += Int12::kUnitBytes, line += 2) {
      each_vector<2, 1>(0, [&](int quad, int half, int at) {
        const Bits a = (Bits)Int12::read(unit, 2 * quad, at),
                   b = (Bits)Int12::read(unit, 2 * quad + 1, at);
        high[half][line + quad] = low_bytes(a >> 8, b >> 8), low[half][line + quad] = low_bytes(a, b);
      });
    }
    for (; line % kAmxRows; ++line)
      high[0][line] = high[1][line] = low[0][line] = low[1][line] = Bits{};
    lines = line;
  }

  // In each lane, those of a's two words and then of b's.
  static HEADRACE_INLINE Bits low_bytes(Bits a, Bits b) {
    const __m512i order = _mm512_set4_epi32(0x0f0d0e0c, 0x0b090a08, 0x07050604, 0x03010200);
    return (Bits)_mm512_shuffle_epi8((__m512i)((a & 0x00ff00ff) | (b << 8 & 0xff00ff00)), order);
  }

  HEADRACE_INLINE void multiply(const GroupTask<SplitInt12>& task, int count, Lookahead& ahead) const {
    using Sums = Bits[2][3][kAmxRows];
    const auto start = [&](const SplitInt12::Inputs* inputs, Sums& sums) {
      for (int half = 0; half < 2; ++half) {
        zero_tile<kSums0>(), zero_tile<kSums1>(), zero_tile<kSums2>();
        for (int line = 0; line < lines; line += kAmxRows) {
          load_tile<kInputs0>(inputs->high + 4 * line, sizeof *inputs);
          load_tile<kWeights0>(high[half] + line, kAmxRowBytes);
          HEADRACE_TILE_PRODUCT(tdpbssd, kSums0, kInputs0, kWeights0);
          load_tile<kWeights1>(low[half] + line, kAmxRowBytes);
          HEADRACE_TILE_PRODUCT(tdpbsud, kSums1, kInputs0, kWeights1);
          load_tile<kInputs1>(inputs->low + 4 * line, sizeof *inputs);
          HEADRACE_TILE_PRODUCT(tdpbusd, kSums1, kInputs1, kWeights0);
          HEADRACE_TILE_PRODUCT(tdpbuud, kSums2, kInputs1, kWeights1);
        }
        store_tile<kSums0>(sums[half][0], kAmxRowBytes);
        store_tile<kSums1>(sums[half][1], kAmxRowBytes);
        store_tile<kSums2>(sums[half][2], kAmxRowBytes);
      }
    };
    in_turns<Sums>(task, count, ahead, 4 * lines, start, [](const Sums& sums, int row, int half) {
      return (sums[half][0][row] << 16) + (sums[half][1][row] << 8) + sums[half][2][row];
    });
  }
};

template <class Weights, class Group>
void multiply_on_tiles(const LinearTask& task) {
  if (task.rows <= Group::kFewRows) return multiply_panel<StreamedTiles<Weights>>(task);
  const TileShapes shapes(kAmxRows, Group::kDepthBytes);
  multiply_integers<Weights, Group>(task);
}

}  // namespace
}  // namespace headrace
