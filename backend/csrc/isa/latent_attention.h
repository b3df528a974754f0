// A cache whose keys are its values too, and so are stored once, token after token.
//
// Many query heads share them. So a lane of a score is a query, and no key need be transposed.
#pragma once

#include "float_attention.h"
#include "small_product.h"

namespace headrace {
namespace {

// What is too large, or is no number, becomes infinite.
HEADRACE_INLINE uint16_t to_f16(float value) {
  const float shrunk = __builtin_fabsf(value) * 0x1p-112f;
  const uint32_t bits = load<uint32_t>(&shrunk), half = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  return uint16_t(smaller(half, 0x7c00u) | (load<uint32_t>(&value) >> 16 & 0x8000));
}

// A Number is a float, or the bits of a float16.
template <class Number>
struct Latents {
  static constexpr bool kHalves = sizeof(Number) == 2;

  static size_t head_bytes(int padded_dim) { return sizeof(Number) * kBlockTokens * padded_dim; }
  static int padded_rows(const AttentionTask& task) {
    return int(round_up(task.tokens * task.group, kLanes));
  }

  static void store_token(const float* key, const float*, int head_dim, int slot, char* head) {
    Number* to = reinterpret_cast<Number*>(head) + slot * round_up(head_dim, kMaxLanes);
    for (int d = 0; d < head_dim; ++d) to[d] = kHalves ? to_f16(key[d]) : key[d];
  }

  // They lie as [dimension][row].
  static void take_queries(const AttentionTask& task, const float* queries, size_t stride) {
    const int rows = padded_rows(task);
    for (int first = 0; first < task.head_dim; first += kMaxLanes) {
      for (int row = 0; row < rows; ++row) {
        const int real = smaller(row, task.tokens * task.group - 1);
        const float* query = queries + real / task.group * stride + real % task.group * task.head_dim;
        for (int d = first; d < smaller(first + kMaxLanes, task.head_dim); ++d) {
          task.queries[d * rows + row] = query[d] * task.scale;
        }
      }
    }
  }

  static void widen(const KeyTile& tile, Keys keys, int dim, float* to) {
    for (int key = keys.first; key < keys.end; ++key, to += dim) {
      const auto* from =
          reinterpret_cast<const Number*>(tile.blocks[key / kBlockTokens]) + key % kBlockTokens * dim;
      for (int d = 0; d < dim; d += kLanes)
        store(to + d, kHalves ? load_f16(from + d) : load(from + d));
    }
  }

  // Turns a vector of rows' scores into weights, and gives the share that their sums so far keep.
  static Vec weigh(const AttentionTask& task, const KeyTile& tile, Keys keys, int row, float* scores,
                   const Sums& sums) {
    const int count = task.tokens * task.group, rows = padded_rows(task);
    Ints firsts{}, ends{};
    for (int lane = 0; lane < smaller(kLanes, count - row); ++lane) {
      const Keys visible = visible_keys(task, tile, row + lane);
      firsts[lane] = visible.first, ends[lane] = visible.end;
    }
    const Vec earlier = load(sums.peaks + row);
    Vec peak = earlier, total{};
    for (int key = keys.first, at = row; key < keys.end; ++key, at += rows) {
      const Vec score = (firsts <= key) & (ends > key) ? load(scores + at) : splat(-kInfinity);
      store(scores + at, score);
      peak = larger(score, peak);
    }
    for (int key = keys.first, at = row; key < keys.end; ++key, at += rows) {
      const Vec weight = power_of_two(load(scores + at) - peak);
      store(scores + at, weight);
      total += weight;
    }
    const Vec kept = power_of_two(earlier - peak);
    store(sums.peaks + row, peak);
    for (int lane = 0; lane < smaller(kLanes, count - row); ++lane) {
      float& weight = sums.weights[(row + lane) * kMaxLanes];
      weight = weight * kept[lane] + total[lane];
    }
    return kept;
  }

  static void attend(const AttentionTask& task, const Segment& segment, float* memory) {
    const int count = task.tokens * task.group, rows = padded_rows(task), dim = task.padded_dim;
    const Sums sums = empty_sums(task, memory);
    float *latents = task.queries + rows * dim, *scores = latents + kTileKeys * dim;
    float* kept = scores + kTileKeys * rows;
    for (int first = segment.first; first < segment.end; first += kTileKeys) {
      const KeyTile tile = segment.sinks ? sink_tile(task) : key_tile(task, first);
      const Keys keys{larger(visible_keys(task, tile, 0).first, 0),
                      smaller(visible_keys(task, tile, count - 1).end, kTileKeys)};
      const int seen = keys.end - keys.first;
      widen(tile, keys, dim, latents);
      small_product(seen, {latents, size_t(dim), 1}, {task.queries, size_t(rows), task.head_dim, rows},
                    scores, rows, FromZero{});
      for (int row = 0; row < rows; row += kLanes) {
        store(kept + row, weigh(task, tile, keys, row, scores, sums));
      }
      small_product(
          count, {scores, 1, size_t(rows)}, {latents, size_t(dim), seen, dim}, sums.values, dim,
          [=](int row, int column) { return load(sums.values + row * dim + column) * kept[row]; });
    }
  }

  static constexpr CacheFormat format(const char* name) {
    return {name, head_bytes, store_token, take_queries, attend, merge, finish<FloatCodes>, 1};
  }
};

}  // namespace
}  // namespace headrace
