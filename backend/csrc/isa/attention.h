// Causal attention over the paged cache, read in place, with an online softmax.
//
// Keys are taken in tiles that start at multiples of 64 positions. A masked position adds an
// exact zero, so a query gets the same bits whichever other queries share its task.
#pragma once

#include "../kernels.h"
#include "vec.h"

namespace headrace {
namespace {

constexpr int kRowVectors = kAccumulators / kQueryRows;

struct KeyTile {
  const float* blocks[kTileBlocks];
  int first_position;
  bool sinks;
};

// Keys of a tile, by index. It may reach outside the tile, or be empty.
struct Keys {
  int first, end;
};

HEADRACE_INLINE int first_visible(const AttentionTask& task, int position) {
  return position < task.windowed_from ? 0 : position - task.window + 1;
}

HEADRACE_INLINE Keys visible_keys(const AttentionTask& task, const KeyTile& tile, int row) {
  const int position = task.first_position + row / task.group;
  // Until the window applies, the sinks are ordinary keys.
  if (tile.sinks) return {0, position < task.windowed_from ? 0 : task.sinks};
  return {first_visible(task, position) - tile.first_position, position + 1 - tile.first_position};
}

// The running softmax of some rows, in the task's scratch memory. Scores are in powers of two.
struct Rows {
  float* queries;  // [padded_dim][kQueryRows] for each kQueryRows rows, scaled
  float* values;   // [row][padded_dim], weighted sums
  float* weights;  // [row][kMaxLanes], sums of weights by lane
  float* peaks;    // [row], the largest score so far

  Rows from(int row, int padded_dim) const {
    return {queries + row * padded_dim, values + row * padded_dim, weights + row * kMaxLanes,
            peaks + row};
  }
};

// While the first rows work on a tile's keys or values, they fetch those of the `next`, in order.
template <int Count, bool Fetch>
HEADRACE_INLINE void score_keys(const AttentionTask& task, const KeyTile& tile, const KeyTile& next,
                                const Rows& rows, int keys, float (*scores)[kTileKeys]) {
  for (int first = 0; first < keys; first += kRowVectors * kLanes) {
    const float *columns[kRowVectors], *coming[kRowVectors];
    Vec sums[Count][kRowVectors];
    HEADRACE_UNROLL
    for (int v = 0; v < kRowVectors; ++v) {
      const int key = first + v * kLanes;
      columns[v] = tile.blocks[key / kBlockTokens] + key % kBlockTokens;
      coming[v] = next.blocks[key / kBlockTokens];
      HEADRACE_UNROLL
      for (int r = 0; r < Count; ++r) sums[r][v] = Vec{};
    }
    const float* queries = rows.queries;
    const size_t end = size_t(task.head_dim) * kBlockTokens;
    _Pragma("GCC unroll 4")
    for (size_t at = 0; at < end; at += kBlockTokens, queries += kQueryRows) {
      Vec key[kRowVectors];
      HEADRACE_UNROLL
      for (int v = 0; v < kRowVectors; ++v) {
        key[v] = load(columns[v] + at);
        if (Fetch && v * kLanes % kBlockTokens == 0) __builtin_prefetch(coming[v] + at, 0, 2);
      }
      HEADRACE_UNROLL
      for (int r = 0; r < Count; ++r) {
        const Vec query = splat(queries[r]);
        HEADRACE_UNROLL
        for (int v = 0; v < kRowVectors; ++v) sums[r][v] = multiply_add(query, key[v], sums[r][v]);
      }
    }
    HEADRACE_UNROLL
    for (int r = 0; r < Count; ++r) {
      HEADRACE_UNROLL
      for (int v = 0; v < kRowVectors; ++v) store(scores[r] + first + v * kLanes, sums[r][v]);
    }
  }
}

// A select, not an addition: slots out of sight may hold anything.
HEADRACE_INLINE void hide_scores(float* scores, Keys visible) {
  for (int first = 0; first < kTileKeys; first += kLanes) {
    const Ints keys = lane_numbers() + first;
    const Ints seen = (keys >= visible.first) & (keys < visible.end);
    store(scores + first, seen ? load(scores + first) : splat(-kInfinity));
  }
}

// Turns scores into weights, and gives the factors that rescale the rows' earlier sums. Each stage
// goes over all rows, so that one row's latency hides behind the others.
template <int Count>
HEADRACE_INLINE void weigh_scores(float (*scores)[kTileKeys], const Rows& rows, float* rescale) {
  for (int r = 0; r < Count; ++r) {
    Vec peaks = splat(rows.peaks[r]);
    HEADRACE_UNROLL
    for (int key = 0; key < kTileKeys; key += kLanes) peaks = larger(load(scores[r] + key), peaks);
    const float peak = max_of(peaks);
    rescale[r] = peak == rows.peaks[r] ? 1 : power_of_two(splat(rows.peaks[r] - peak))[0];
    rows.peaks[r] = peak;
  }
  for (int r = 0; r < Count; ++r) {
    const Vec peak = splat(rows.peaks[r]);
    Vec total = load(rows.weights + r * kMaxLanes) * rescale[r];
    HEADRACE_UNROLL
    for (int key = 0; key < kTileKeys; key += kLanes) {
      const Vec weight = power_of_two(load(scores[r] + key) - peak);
      store(scores[r] + key, weight);
      total += weight;
    }
    store(rows.weights + r * kMaxLanes, total);
  }
}

template <int Count, int Vectors, bool Fetch>
HEADRACE_INLINE void add_values(const AttentionTask& task, const KeyTile& tile,
                                const KeyTile& next, const Rows& rows, Keys keys, int column,
                                const float (*weights)[kTileKeys], const float* rescale) {
  const size_t stride = task.padded_dim, values_start = task.head_dim * kBlockTokens;
  Vec sums[Count][Vectors];
  HEADRACE_UNROLL
  for (int r = 0; r < Count; ++r) {
    HEADRACE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = load(rows.values + r * stride + column + v * kLanes) * rescale[r];
    }
  }
  for (int key = keys.first; key < keys.end;) {
    const int block = key / kBlockTokens, count = smaller(keys.end, (block + 1) * kBlockTokens) - key;
    const float* from = tile.blocks[block] + values_start + key % kBlockTokens * stride + column;
    const float* coming = next.blocks[block] + values_start + column * kBlockTokens;
    const float* weight = weights[0] + key;
    const auto add_key = [&]() __attribute__((always_inline)) {
      Vec value[Vectors];
      HEADRACE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        value[v] = load(from + v * kLanes);
        if (Fetch && v * kLanes % 16 == 0) __builtin_prefetch(coming + v * kLanes, 0, 2);
      }
      HEADRACE_UNROLL
      for (int r = 0; r < Count; ++r) {
        const Vec share = splat(weight[r * kTileKeys]);
        HEADRACE_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(share, value[v], sums[r][v]);
      }
      from += stride, coming += Vectors * kLanes, ++weight;
    };
    if (count == kBlockTokens) {
      HEADRACE_UNROLL
      for (int i = 0; i < kBlockTokens; ++i) add_key();
    } else {
      for (int i = 0; i < count; ++i) add_key();
    }
    key += count;
  }
  HEADRACE_UNROLL
  for (int r = 0; r < Count; ++r) {
    HEADRACE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(rows.values + r * stride + column + v * kLanes, sums[r][v]);
    }
  }
}

template <int Count, bool Fetch>
__attribute__((noinline)) void attend_tile(const AttentionTask& task, const KeyTile& tile,
                                           const KeyTile& next, const Rows& rows, int first_row) {
  const auto visible = [&](int r) { return visible_keys(task, tile, first_row + r); };
  const Keys oldest = visible(0), newest = visible(Count - 1);
  const Keys keys{larger(oldest.first, 0), smaller(newest.end, kTileKeys)};
  if (keys.first >= keys.end) return;
  alignas(64) float scores[Count][kTileKeys];
  float rescale[Count];
  score_keys<Count, Fetch>(task, tile, next, rows, keys.end, scores);
  if (newest.first > 0 || oldest.end < kTileKeys) {
    for (int r = 0; r < Count; ++r) hide_scores(scores[r], visible(r));
  }
  weigh_scores<Count>(scores, rows, rescale);
  for (int column = 0; column < task.padded_dim; column += kRowVectors * kLanes) {
    with_count<kRowVectors>((task.padded_dim - column) / kLanes, [&](auto vectors) {
      add_values<Count, vectors.value, Fetch>(task, tile, next, rows, keys, column, scores, rescale);
    });
  }
}

KeyTile key_tile(const AttentionTask& task, int first_position) {
  const int last_block = (task.first_position + task.tokens - 1) / kBlockTokens;
  KeyTile tile{{}, first_position, false};
  for (int b = 0; b < kTileBlocks; ++b) {
    // Past the sequence's end its last block stands in, and is masked.
    const int index = smaller(first_position / kBlockTokens + b, last_block);
    tile.blocks[b] = task.head + task.blocks[index] * task.block_stride;
  }
  return tile;
}

void attention(const AttentionTask& task) {
  const int count = task.tokens * task.group, dim = task.padded_dim;
  float* const memory = task.scratch;
  float* const values = memory + (count + kQueryRows) * dim;
  const Rows rows{memory, values, values + count * dim, values + count * (dim + kMaxLanes)};
  std::memset(rows.values, 0, count * (dim + kMaxLanes) * sizeof(float));
  // Finite, so that a tile of which a row sees nothing leaves it as it was.
  for (int r = 0; r < count; ++r) rows.peaks[r] = -__FLT_MAX__;
  const float scale = task.scale * 1.44269504f;
  const auto take_queries = [&](const float* queries, size_t stride) {
    for (int r = 0; r < count; ++r) {
      const float* q = queries + r / task.group * stride + r % task.group * task.head_dim;
      float* to = rows.queries + (r - r % kQueryRows) * dim + r % kQueryRows;
      for (int d = 0; d < task.head_dim; ++d) to[d * kQueryRows] = q[d] * scale;
    }
  };
  const auto attend = [&](const KeyTile& tile, const KeyTile& next) {
    for (int row = 0; row < count; row += kQueryRows) {
      with_count<kQueryRows>(count - row, [&](auto some) {
        const auto work = row == 0 ? attend_tile<some.value, true> : attend_tile<some.value, false>;
        work(task, tile, next, rows.from(row, dim), row);
      });
    }
  };

  const int start = first_visible(task, task.first_position) / kTileKeys * kTileKeys;
  const int end = task.first_position + task.tokens;
  if (task.sinks > 0 && end > task.windowed_from) {
    const float* block = task.head + task.sink_block * task.block_stride;
    take_queries(task.sink_q, task.sink_q_stride);
    attend({{block, block, block, block}, 0, true}, key_tile(task, start));
  }
  take_queries(task.q, task.q_stride);
  for (int first = start; first < end; first += kTileKeys) {
    KeyTile next = key_tile(task, first + kTileKeys);
    if (first + kTileKeys >= end) std::memcpy(next.blocks, task.following, sizeof next.blocks);
    attend(key_tile(task, first), next);
  }
  for (int r = 0; r < count; ++r) {
    float* out = task.out + r / task.group * task.out_stride + r % task.group * task.head_dim;
    const float inverse = 1.0f / sum_of(load(rows.weights + r * kMaxLanes));
    for (int d = 0; d < task.head_dim; ++d) out[d] = rows.values[r * dim + d] * inverse;
  }
}

}  // namespace
}  // namespace headrace
