// The ops of a program that know about heads, positions and the KV cache.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace headrace {
namespace {

constexpr int kAttentionTaskRows = 96;

// Rotates dimension d against d + half, and copies those past 2 * half. `out` steps by `stride` and
// may be `head` itself.
void rotate(const float* head, int dim, const float* rotation, int half, float* out, int stride) {
  for (int d = 0; d < half; ++d) {
    const float cos = rotation[d], sin = rotation[half + d], low = head[d], high = head[half + d];
    out[d * stride] = low * cos - high * sin;
    out[(half + d) * stride] = high * cos + low * sin;
  }
  for (int d = 2 * half; d < dim; ++d) out[d * stride] = head[d];
}

void write_rotation(int64_t position, const std::vector<double>& frequencies, double stretch,
                    double amplitude, float* out) {
  const size_t half = frequencies.size();
  for (size_t d = 0; d < half; ++d) {
    const double slowing = stretch == 1 || d == 0 ? 1 : std::pow(stretch, double(d) / (half - 1));
    const double angle = double(position) * frequencies[d] / slowing;
    out[d] = float(amplitude * std::cos(angle));
    out[half + d] = float(amplitude * std::sin(angle));
  }
}

}  // namespace

// A row is the rotation to the token's position, then the one from there to its sink position.
Buffer Program::rotation(std::vector<double> frequencies, double amplitude,
                         std::optional<int> column) {
  require(column.value_or(0) >= 0 && column.value_or(0) < 1024, "a column is out of range");
  require(frequencies.size() <= 2048, "a rotation is wider than any head");
  const int dim = 2 * int(frequencies.size());
  const Buffer result = buffer(2 * dim, false);
  columns_needed_ = std::max(columns_needed_, column.value_or(-1) + 1);
  record_rowwise(result, [=, out = result.view()](const Batch& batch, int row) {
    const int64_t position = batch.positions[row], to_sinks = batch.sink_positions[row] - position;
    const double stretch = column ? batch.columns[size_t(row) * batch.column_count + *column] : 1;
    write_rotation(position, frequencies, stretch, amplitude, out.row(row));
    write_rotation(to_sinks, frequencies, stretch, 1, out.row(row) + dim);
  });
  return result;
}

Buffer Program::own_rotation(const Buffer* rotation, const KvCache& cache) const {
  if (!rotation) return {};  // whose rows are all null
  require(rotation->width <= 2 * cache.head_dim && rotation->width % 4 == 0 && !rotation->per_output,
          "the rotation's width does not fit the head size");
  return own(*rotation);
}

int Program::query_heads(const Buffer& qkv, const KvCache& cache) {
  require_unsealed();
  const int heads = qkv.width / cache.head_dim - 2 * cache.heads;
  require(!qkv.per_output && qkv.width % cache.head_dim == 0 && heads > 0 &&
              heads % cache.heads == 0,
          "the queries, keys and values do not fit the cache's heads");
  require(heads <= (1 << 14) && int64_t{max_tokens_} * cache.heads < INT32_MAX,
          "there are too many heads");
  if (int(block_limits_.size()) <= cache.group) block_limits_.resize(cache.group + 1, INT32_MAX);
  block_limits_[cache.group] = std::min(block_limits_[cache.group], cache.blocks);
  return heads;
}

void Program::norm_heads(const Buffer& qkv, const Norm& queries, const Norm& keys,
                         const KvCache& cache) {
  const int heads = query_heads(qkv, cache), normed = heads + cache.heads, dim = cache.head_dim;
  require(queries.fits(dim) && keys.fits(dim), "a norm's width is not the head size");
  record_rowwise(qkv, [=, in = own(qkv)](const Batch&, int row) {
    for (int h = 0; h < normed; ++h) {
      float* head = in.row(row) + h * dim;
      processor_->kernels.add_norm((h < heads ? queries : keys).task(nullptr, head, head));
    }
  });
}

void Program::rotate_and_store(const Buffer& qkv, const Buffer* rotation,
                               std::shared_ptr<KvCache> cache) {
  const int heads = query_heads(qkv, *cache), dim = cache->head_dim;
  const Buffer turns = own_rotation(rotation, *cache);
  record_rowwise(qkv, [=, in = own(qkv)](const Batch& batch, int row) {
    const float* turn = turns.row(row);
    float* queries = in.row(row);
    for (int h = 0; turn && h < heads; ++h) {
      rotate(queries + h * dim, dim, turn, turns.width / 4, queries + h * dim, 1);
    }
    const int slot = int(batch.positions[row] % kBlockTokens);
    for (int h = 0; h < cache->heads; ++h) {
      const float* key = queries + (heads + h) * dim;
      float* stored = cache->head(batch.groups[cache->group].token_blocks[row], h);
      rotate(key, dim, turn, turns.width / 4, stored + slot, kBlockTokens);
      std::copy_n(key + cache->heads * dim, dim,
                  stored + dim * kBlockTokens + slot * cache->padded_dim());
    }
  });
}

Buffer Program::attention(const Buffer& qkv, const Buffer* rotation, std::shared_ptr<KvCache> cache,
                          float scale) {
  const int heads = query_heads(qkv, *cache), dim = cache->head_dim;
  const int group = heads / cache->heads, run = divide_up(kAttentionTaskRows, group);
  const Buffer turns = own_rotation(rotation, *cache), result = buffer(heads * dim, false);
  ops_.push_back([=, in = own(qkv), out = result.view()](const Batch& batch) {
    const GroupBatch& held = batch.groups[cache->group];
    std::vector<Span> pieces;
    for (Span rest : held.spans) {
      for (; rest.tokens > 0; rest.tokens -= run, rest.first_token += run) {
        pieces.push_back(rest);
        pieces.back().tokens = std::min(run, rest.tokens);
        rest.first_position += run;
      }
    }
    processor_->reserve_scratch(size_t(run * group + kQueryRows) * 2 * (cache->padded_dim() + kMaxLanes));
    processor_->pool.run(int(pieces.size()) * cache->heads, [&](int task, int thread) {
      const Span& piece = pieces[task % pieces.size()];
      const int head = int(task / pieces.size()), column = head * group * dim;
      const auto [window, sinks] = piece.retention;
      // The queries for the sinks wait where the task will write its results at the end.
      const Buffer& sink_queries = sinks && turns.data ? out : in;
      for (int token = 0; &sink_queries == &out && token < piece.tokens; ++token) {
        const int row = piece.first_token + token;
        for (int at = column; at < column + group * dim; at += dim) {
          rotate(in.row(row) + at, dim, turns.row(row) + turns.width / 2, turns.width / 4,
                 out.row(row) + at, 1);
        }
      }
      const size_t next_blocks = pieces[(task + 1) % pieces.size()].first_block;
      const auto following = [&](size_t index) {
        const int block = held.blocks[std::min(next_blocks + index, held.blocks.size() - 1)];
        return cache->head(block, int((task + 1) / pieces.size()) % cache->heads);
      };
      processor_->kernels.attention(
          {in.row(piece.first_token) + column, in.stride, out.row(piece.first_token) + column,
           out.stride, piece.tokens, piece.first_position, group, dim, cache->padded_dim(), scale,
           cache->head(0, head), cache->block_stride(), &held.blocks[piece.first_block],
           piece.windowed_from, window, sinks, held.blocks[piece.sink_block],
           sink_queries.row(piece.first_token) + column, sink_queries.stride,
           processor_->scratch(thread), {following(0), following(1), following(2), following(3)}});
    });
  });
  return result;
}

}  // namespace headrace
