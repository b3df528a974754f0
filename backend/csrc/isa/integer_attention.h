// The KV cache in integers of 16 or 8 bits, with attention in exact sums of 16-bit products.
//
// A token's key and value are rounded once, as they are stored, each with a scale of its own. After
// a head's values comes a word for each token: in its high half the key's scale as bfloat16, and in
// its low half the logarithm of the value's. That logarithm is added to the score, so the weights
// of a tile include the values' scales, and are rounded against the largest of them.
#pragma once

#include "attention.h"
#include "rounding.h"

namespace headrace {
namespace {

constexpr float kLongestVector = 32000;  // in steps; the product of two such fits 31 bits
constexpr float kLargestWeight = 8189;   // a tile of these times values up to 4,095 does too
constexpr float kLogUnits = 128;         // to a doubling

// kLargestWeight * 2^x for x up to 0, as closely as it will be rounded. Exactly 0 from -127 down.
HEADRACE_INLINE Vec weight_of(Vec x) {
  constexpr float kMinimax[] = {0.0551716669f * kLargestWeight, 0.242611122f * kLargestWeight,
                                0.693260986f * kLargestWeight, 0.999928074f * kLargestWeight};
  return power_series(x, kMinimax);
}

// The step that makes a vector kLongestVector steps long.
HEADRACE_INLINE float step_by_length(const float* x, int count) {
  Vec squares{};
  for (int i = 0; i < count; i += kLanes) squares = multiply_add(load(x + i), load(x + i), squares);
  return larger(1e-18f, __builtin_sqrtf(sum_of(squares)) / kLongestVector);
}

template <class Code>
struct IntegerCodes {
  using Lanes = Ints;
  static constexpr bool kBytes = sizeof(Code) == 1;
  static constexpr int kPerLane = 2, kLaneBytes = 2 * sizeof(Code), kScaleBytes = 4 * kBlockTokens;
  static constexpr float kPeakWeight = kLargestWeight;

  static HEADRACE_INLINE Ints read(const char* from) {
    return kBytes ? load_widened(from) : load<Ints>(from);
  }
  static HEADRACE_INLINE void add(Ints& sum, Ints stored, const float* pair) {
    add_word_products(sum, stored, broadcast(pair));
  }

  // Bytes cannot hold a large dimension beside small ones, so it is spread over the others.
  static HEADRACE_INLINE void mix(float* row, int padded_dim) {
    const int size = padded_dim & -padded_dim;
    for (int at = 0; kBytes && at < padded_dim; at += size) hadamard(row + at, size, row + at);
  }

  static HEADRACE_INLINE void mixed(const float* from, int head_dim, int padded_dim, float* row) {
    copy_padded(from, head_dim, padded_dim, row);
    mix(row, padded_dim);
  }

  static void store_token(const float* key, const float* value, int head_dim, int slot, char* head) {
    const int dim = int(round_up(head_dim, kMaxLanes));
    const size_t values = values_start<IntegerCodes>(dim);
    alignas(64) float row[kMaxHeadDim];
    alignas(64) Code codes[kMaxHeadDim];

    mixed(value, head_dim, dim, row);
    constexpr float kLevels = kBytes ? 127 : 4095;
    const float step = step_for(row, dim, kLevels);
    const int log =
        step < kInfinity ? int(__builtin_log2f(larger(step, 0x1p-60f)) * kLogUnits + 16385) - 16384 : 0;
    write_codes(row, dim, power_of_two(splat(-log / kLogUnits))[0], kLevels, codes);
    // Code by code, since another thread may be storing the other token of the pair.
    Code* pairs = reinterpret_cast<Code*>(head + values) + slot / 2 * 2 * dim + slot % 2;
    for (int d = 0; d < dim; ++d) pairs[2 * d] = codes[d];

    mixed(key, head_dim, dim, row);
    const float least = kBytes ? step_for(row, dim, 127) : step_by_length(row, dim);
    // Codes cannot show that a number was not finite, so the token's scores do.
    const float scale =
        least < kInfinity && step < kInfinity ? to_bf16(splat(least), 0xffff)[0] : __builtin_nanf("");
    write_codes(row, dim, 1 / scale, kBytes ? 127 : 32767, codes);
    for (int d = 0; d < dim; d += 2) {
      std::memcpy(head + (d / 2 * kBlockTokens + slot) * kLaneBytes, codes + d, kLaneBytes);
    }
    const uint32_t word = load<uint32_t>(&scale) | uint16_t(log);
    std::memcpy(head + 2 * values + 4 * slot, &word, 4);
  }

  static void take_query(const AttentionTask& task, const float* query, float* to) {
    const int dim = task.padded_dim;
    alignas(64) float row[kMaxHeadDim];
    alignas(64) int16_t codes[kMaxHeadDim];
    mixed(query, task.head_dim, dim, row);
    const float step = step_by_length(row, dim);
    write_codes(row, dim, 1 / step, 32767, codes);
    for (int d = 0; d < dim; d += 2) std::memcpy(to + d / 2 * kQueryRows, codes + d, 4);
    to[dim * kQueryRows] = step * task.scale;
  }

  alignas(64) float key_scales[kTileKeys], value_logs[kTileKeys], value_inverses[kTileKeys];

  IntegerCodes(const AttentionTask& task, const KeyTile& tile, const KeyTile& next) {
    const size_t scales = 2 * values_start<IntegerCodes>(task.padded_dim);
    for (const char* block : next.blocks) __builtin_prefetch(block + scales, 0, 2);
    for (int key = 0; key < kTileKeys; key += kLanes) {
      const Bits words = load<Bits>(tile.blocks[key / kBlockTokens] + scales + key % kBlockTokens * 4);
      const Vec logs = __builtin_convertvector((Ints)(words << 16) >> 16, Vec) * (1 / kLogUnits);
      store(key_scales + key, (Vec)(words & 0xffff0000));
      store(value_logs + key, logs);
      store(value_inverses + key, power_of_two(-logs));
    }
  }

  HEADRACE_INLINE Vec score(Ints sum, int key, const float* query_scale) const {
    const Vec product = __builtin_convertvector(sum, Vec) * load(key_scales + key);
    return multiply_add(product, splat(*query_scale), load(value_logs + key));
  }

  template <int Count, bool Fetch>
  HEADRACE_INLINE void weigh_and_add(const AttentionTask& task, const KeyTile& tile,
                                     const KeyTile& next, Keys keys, float (*scores)[kTileKeys],
                                     const Sums& sums) const {
    alignas(64) float peaks[kMaxLanes], kept[kMaxLanes], added[kMaxLanes];
    for (int r = 0; r < Count; r += kLanes) store(peaks + r, splat(-__FLT_MAX__));
    for (int r = 0; r < Count; ++r) peaks[r] = peak_of(scores[r], -__FLT_MAX__);
    Vec totals[Count];
    for (int r = 0; r < Count; ++r) {
      const Vec peak = splat(peaks[r]);
      Vec total{};
      HEADRACE_UNROLL
      for (int key = 0; key < kTileKeys; key += kLanes) {
        const Vec weight = weight_of(load(scores[r] + key) - peak);
        const auto words = __builtin_convertvector((Bits)(weight + kRounder), Halves);
        std::memcpy(scores[r] + key / 2, &words, sizeof words);
        total = multiply_add(weight, load(value_inverses + key), total);
      }
      totals[r] = total;
    }
    // A lane is a row. Lanes past the last row leave their peaks as they are.
    for (int r = 0; r < Count; r += kLanes) {
      const Vec earlier = load(sums.peaks + r), own = load(peaks + r), peak = larger(own, earlier);
      store(kept + r, power_of_two(earlier - peak));
      store(added + r, power_of_two(own - peak));
      store(sums.peaks + r, peak);
    }
    const auto add = [&](float* sum, int r, Vec term) {
      store(sum, multiply_add(term, splat(added[r]), load(sum) * kept[r]));
    };
    add_values<IntegerCodes, Count, Fetch>(
        task, tile, next, keys, scores, [](int, int) { return Ints{}; },
        [&, values = sums.values, dim = task.padded_dim](int r, int at, Ints sum) {
          add(values + r * dim + at, r, __builtin_convertvector(sum, Vec));
        });
    for (int r = 0; r < Count; ++r) add(sums.weights + r * kMaxLanes, r, totals[r]);
  }
};

}  // namespace
}  // namespace headrace
