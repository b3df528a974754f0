// The KV cache in float32, with an online softmax.
#pragma once

#include "attention.h"

namespace headrace {
namespace {

struct FloatCodes {
  using Lanes = Vec;
  static constexpr int kPerLane = 1, kLaneBytes = 4, kScaleBytes = 0;
  static constexpr float kPeakWeight = 1;

  static HEADRACE_INLINE Vec read(const char* from) { return load(from); }
  static HEADRACE_INLINE void add(Vec& sum, Vec stored, const float* factor) {
    sum = multiply_add(splat(*factor), stored, sum);
  }
  static void mix(float*, int) {}

  // The padding keeps the zeros that the cache starts with.
  static void store_token(const float* key, const float* value, int head_dim, int slot, char* head) {
    const int padded_dim = int(round_up(head_dim, kMaxLanes));
    float* keys = reinterpret_cast<float*>(head);
    for (int d = 0; d < head_dim; ++d) keys[d * kBlockTokens + slot] = key[d];
    std::memcpy(keys + (kBlockTokens + slot) * padded_dim, value, head_dim * sizeof(float));
  }

  static void take_query(const AttentionTask& task, const float* query, float* to) {
    for (int d = 0; d < task.padded_dim; ++d)
      to[d * kQueryRows] = d < task.head_dim ? query[d] * task.scale : 0;
  }

  FloatCodes(const AttentionTask&, const KeyTile&, const KeyTile&) {}

  HEADRACE_INLINE Vec score(Vec sum, int, const float*) const { return sum; }

  // Each stage goes over all rows, so that one row's latency hides behind the others.
  template <int Count, bool Fetch>
  HEADRACE_INLINE void weigh_and_add(const AttentionTask& task, const KeyTile& tile,
                                     const KeyTile& next, Keys keys, float (*scores)[kTileKeys],
                                     const Sums& sums) const {
    float kept[Count];
    for (int r = 0; r < Count; ++r) {
      const float peak = peak_of(scores[r], sums.peaks[r]);
      kept[r] = peak == sums.peaks[r] ? 1 : power_of_two(splat(sums.peaks[r] - peak))[0];
      sums.peaks[r] = peak;
    }
    for (int r = 0; r < Count; ++r) {
      const Vec peak = splat(sums.peaks[r]);
      Vec total = load(sums.weights + r * kMaxLanes) * kept[r];
      HEADRACE_UNROLL
      for (int key = 0; key < kTileKeys; key += kLanes) {
        const Vec weight = power_of_two(load(scores[r] + key) - peak);
        store(scores[r] + key, weight);
        total += weight;
      }
      store(sums.weights + r * kMaxLanes, total);
    }
    const auto values = [&, dim = task.padded_dim](int r, int at) {
      return sums.values + r * dim + at;
    };
    add_values<FloatCodes, Count, Fetch>(
        task, tile, next, keys, scores, [&](int r, int at) { return load(values(r, at)) * kept[r]; },
        [&](int r, int at, Vec sum) { store(values(r, at), sum); });
  }
};

}  // namespace
}  // namespace headrace
