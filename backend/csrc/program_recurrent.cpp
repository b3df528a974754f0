// The op of a recurrent layer. A task is one value head of one span.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace headrace {
namespace {

// From [channel][tap] of all queries, keys and values, to [value head][tap][its own padded channels].
Floats by_head(const Floats& weights, const StateCache& cache) {
  const StateLayout& at = cache.layout;
  Floats result(size_t(cache.heads) * at.taps * at.channels);
  for (int head = 0; head < cache.heads; ++head) {
    const auto take = [&](int first, int count, int to) {
      for (int i = 0; i < count * at.taps; ++i) {
        result[(head * at.taps + i % at.taps) * at.channels + to + i / at.taps] =
            weights[first * at.taps + i];
      }
    };
    const int key_head = head / (cache.heads / cache.key_heads);
    take(key_head * at.key_dim, at.key_dim, 0);
    take((cache.key_heads + key_head) * at.key_dim, at.key_dim, at.keys);
    take(2 * cache.key_heads * at.key_dim + head * at.value_dim, at.value_dim, 2 * at.keys);
  }
  return result;
}

}  // namespace

Buffer Program::gated_delta(const Buffer& x, const Buffer& gates, const Floats& convolution,
                            const Floats& log_rates, const Floats& rate_biases, const Norm& norm,
                            std::shared_ptr<StateCache> cache) {
  const StateLayout at = cache->layout;
  const int heads = cache->heads, keys = cache->key_heads * at.key_dim, values = heads * at.value_dim;
  require(
      !x.per_output && !gates.per_output && x.width == 2 * (keys + values) && gates.width == 2 * heads,
      "the rows do not fit the state's heads");
  require(convolution.size() == size_t(2 * keys + values) * at.taps && int(log_rates.size()) == heads &&
              int(rate_biases.size()) == heads && norm.fits(at.value_dim),
          "the weights do not fit the state's heads");
  require(int64_t{max_tokens_} * heads < INT32_MAX, "there are too many heads");
  const Buffer in = own(x), gate = own(gates), result = buffer(values, false), out = result.view();
  limit_blocks(cache->group, cache->blocks);
  position_limit_ = std::min<int64_t>(position_limit_, 1 << 28);  // a block's index is kept as a float

  ops_.push_back([=, filters = by_head(convolution, *cache)](const Batch& batch) {
    const GroupBatch& held = batch.groups[cache->group];
    for (const Span& span : held.spans) {
      require(span.retention.window != 1, "a state needs the block of the token before");
    }
    processor_->reserve_scratch(at.scratch);
    processor_->pool.run(int(held.spans.size()) * heads, [&](int task, int thread) {
      const Span& span = held.spans[task / heads];
      const int head = task % heads, first = span.first_token;
      const float* query = in.row(first) + head / (heads / cache->key_heads) * at.key_dim;
      const float* value = in.row(first) + 2 * keys + head * at.value_dim;
      processor_->kernels.gated_delta(
          {at,
           span.tokens,
           int(batch.positions[first]),
           cache->head(head),
           cache->block_stride(),
           &held.blocks[span.first_block + span.first_position / kBlockTokens],
           query,
           query + keys,
           value,
           value + values,
           in.stride,
           gate.row(first) + head,
           gate.row(first) + heads + head,
           gate.stride,
           &filters[size_t(head) * at.taps * at.channels],
           std::exp(log_rates[head]),
           rate_biases[head],
           norm.weight.data(),
           norm.eps,
           out.row(first) + head * at.value_dim,
           out.stride,
           processor_->scratch(thread)});
    });
  });
  return result;
}

}  // namespace headrace
