// The ops of a program that know about heads and positions, up to storing them in the KV cache.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace headrace {
namespace {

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
Buffer Program::rotation(std::vector<double> frequencies, double amplitude, std::optional<int> column) {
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
  require(!qkv.per_output && qkv.width % cache.head_dim == 0 && heads > 0 && heads % cache.heads == 0,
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
    if (turns.data)
      processor_->kernels.rotate(in.row(row), heads + cache->heads, dim, turns.row(row),
                                 turns.width / 4);
    const int slot = int(batch.positions[row] % kBlockTokens),
              block = batch.groups[cache->group].token_blocks[row];
    for (int h = 0; h < cache->heads; ++h) {
      const float* key = in.row(row) + (heads + h) * dim;
      cache->format.store(key, key + cache->heads * dim, dim, slot, cache->head(block, h));
    }
  });
}

}  // namespace headrace
