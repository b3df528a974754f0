// Causal attention over the paged cache, read in place, with an online softmax.
//
// Keys are taken in tiles that start at multiples of 64 positions. A masked position adds an
// exact zero, so a query gets the same bits whichever other queries share its task.
#pragma once

#include "../kernels.h"
#include "vec.h"

namespace headrace {
namespace {

constexpr int kTileBlocks = kTileKeys / kBlockTokens;
constexpr int kQueryRows = 6;  // a row is one head of one token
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

// The running softmax of some rows, in the task's scratch memory.
struct Rows {
  float* queries;  // [row][padded_dim], scaled
  float* values;   // [row][padded_dim], weighted sums
  float* weights;  // [row][kMaxLanes], sums of weights by lane
  float* peaks;    // [row], the largest score so far

  Rows from(int row, int padded_dim) const {
    return {queries + row * padded_dim, values + row * padded_dim, weights + row * kMaxLanes,
            peaks + row};
  }
};

template <int Count>
HEADRACE_INLINE void score_keys(const AttentionTask& task, const KeyTile& tile, const Rows& rows,
                                int keys, float (*scores)[kTileKeys]) {
  for (int first = 0; first < keys; first += kRowVectors * kLanes) {
    const float* columns[kRowVectors];
    Vec sums[Count][kRowVectors];
    HEADRACE_UNROLL
    for (int v = 0; v < kRowVectors; ++v) {
      const int key = first + v * kLanes;
      columns[v] = tile.blocks[key / kBlockTokens] + key % kBlockTokens;
      HEADRACE_UNROLL
      for (int r = 0; r < Count; ++r) sums[r][v] = Vec{};
    }
    const size_t stride = task.padded_dim, head_dim = task.head_dim;
    for (size_t d = 0; d < head_dim; ++d) {
      Vec key[kRowVectors];
      HEADRACE_UNROLL
      for (int v = 0; v < kRowVectors; ++v) {
        key[v] = load(columns[v] + d * kBlockTokens);
        // The values follow the keys and are wanted next.
        __builtin_prefetch(columns[v] + (head_dim + d) * kBlockTokens, 0, 2);
      }
      HEADRACE_UNROLL
      for (int r = 0; r < Count; ++r) {
        const Vec query = splat(rows.queries[r * stride + d]);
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

// Turns a row's scores into weights, and returns the factor that rescales its earlier sums.
HEADRACE_INLINE float weigh_scores(float* scores, Keys visible, float& peak, float* weights) {
  Vec masked[kTileKeys / kLanes];
  Vec peaks = splat(peak);
  HEADRACE_UNROLL
  for (int v = 0; v < kTileKeys / kLanes; ++v) {
    masked[v] = load(scores + v * kLanes);
    // A select, not an addition: slots out of sight may hold anything.
    const Ints keys = lane_numbers() + v * kLanes;
    if (visible.end < kTileKeys) masked[v] = keys < visible.end ? masked[v] : splat(-kInfinity);
    if (visible.first > 0) masked[v] = keys >= visible.first ? masked[v] : splat(-kInfinity);
    peaks = larger(masked[v], peaks);
  }
  const float new_peak = max_of(peaks);
  const Vec rescale = exponential(splat(peak - new_peak));
  Vec total = load(weights) * rescale;
  HEADRACE_UNROLL
  for (int v = 0; v < kTileKeys / kLanes; ++v) {
    const Vec weight = exponential(masked[v] - new_peak);
    store(scores + v * kLanes, weight);
    total += weight;
  }
  store(weights, total);
  peak = new_peak;
  return rescale[0];
}

template <int Count, int Vectors>
HEADRACE_INLINE void add_values(const AttentionTask& task, const KeyTile& tile,
                                const KeyTile& next, const Rows& rows, Keys keys, int column,
                                const float (*weights)[kTileKeys], const float* rescale) {
  const size_t stride = task.padded_dim;
  Vec sums[Count][Vectors];
  HEADRACE_UNROLL
  for (int r = 0; r < Count; ++r) {
    HEADRACE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = load(rows.values + r * stride + column + v * kLanes) * rescale[r];
    }
  }
  for (int key = keys.first; key < keys.end;) {
    const int block = key / kBlockTokens;
    const size_t offset = key % kBlockTokens * stride + column;
    const float* from = tile.blocks[block] + task.head_dim * kBlockTokens + offset;
    const float* next_keys = next.blocks[block] + offset;
    for (const int end = smaller(keys.end, (block + 1) * kBlockTokens); key < end; ++key) {
      Vec value[Vectors];
      HEADRACE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        value[v] = load(from + v * kLanes);
        if (v * kLanes % 16 == 0) __builtin_prefetch(next_keys + v * kLanes, 0, 2);
      }
      HEADRACE_UNROLL
      for (int r = 0; r < Count; ++r) {
        const Vec weight = splat(weights[r][key]);
        HEADRACE_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(weight, value[v], sums[r][v]);
      }
      from += stride;
      next_keys += stride;
    }
  }
  HEADRACE_UNROLL
  for (int r = 0; r < Count; ++r) {
    HEADRACE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(rows.values + r * stride + column + v * kLanes, sums[r][v]);
    }
  }
}

template <int Count>
__attribute__((noinline)) void attend_tile(const AttentionTask& task, const KeyTile& tile,
                                           const KeyTile& next, const Rows& rows, int first_row) {
  const auto visible = [&](int r) { return visible_keys(task, tile, first_row + r); };
  const Keys keys{larger(visible(0).first, 0), smaller(visible(Count - 1).end, kTileKeys)};
  if (keys.first >= keys.end) return;
  alignas(64) float scores[Count][kTileKeys];
  float rescale[Count];
  score_keys<Count>(task, tile, rows, keys.end, scores);
  for (int r = 0; r < Count; ++r) {
    rescale[r] = weigh_scores(scores[r], visible(r), rows.peaks[r], rows.weights + r * kMaxLanes);
  }
  for (int column = 0; column < task.padded_dim; column += kRowVectors * kLanes) {
    with_count<kRowVectors>((task.padded_dim - column) / kLanes, [&](auto vectors) {
      add_values<Count, vectors.value>(task, tile, next, rows, keys, column, scores, rescale);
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
  const Rows rows{memory, memory + count * dim, memory + count * 2 * dim,
                  memory + count * (2 * dim + kMaxLanes)};
  std::memset(rows.values, 0, count * (dim + kMaxLanes) * sizeof(float));
  // Finite, so that a tile of which a row sees nothing leaves it as it was.
  for (int r = 0; r < count; ++r) rows.peaks[r] = -__FLT_MAX__;
  const auto take_queries = [&](const float* queries, size_t stride) {
    for (int r = 0; r < count; ++r) {
      const float* q = queries + r / task.group * stride + r % task.group * task.head_dim;
      for (int d = 0; d < task.head_dim; ++d) rows.queries[r * dim + d] = q[d] * task.scale;
    }
  };
  const auto attend = [&](const KeyTile& tile, const KeyTile& next) {
    for (int row = 0; row < count; row += kQueryRows) {
      with_count<kQueryRows>(count - row, [&](auto some) {
        attend_tile<some.value>(task, tile, next, rows.from(row, dim), row);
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
    attend(key_tile(task, first), key_tile(task, first + kTileKeys));
  }
  for (int r = 0; r < count; ++r) {
    float* out = task.out + r / task.group * task.out_stride + r % task.group * task.head_dim;
    const float inverse = 1.0f / sum_of(load(rows.weights + r * kMaxLanes));
    for (int d = 0; d < task.head_dim; ++d) out[d] = rows.values[r * dim + d] * inverse;
  }
}

}  // namespace
}  // namespace headrace
