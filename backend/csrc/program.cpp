#include "program.h"

#include <algorithm>
#include <cmath>

namespace headrace {
namespace {

constexpr int kRowwiseTaskFloats = 4096;   // less work than this is not worth handing over
constexpr int kLinearTaskFloats = 100000;  // a task's inputs stay in the second-level cache
constexpr int kLinearRowUnit = 48;         // whole tiles on every instruction set
constexpr int kAttentionTaskRows = 96;

// Rotates dimension d against d + half. `out` steps by `stride` and may be `head` itself.
void rotate(const float* head, const float* rotation, int half, float* out, int stride) {
  for (int d = 0; d < half; ++d) {
    const float cos = rotation[d], sin = rotation[half + d], low = head[d], high = head[half + d];
    out[d * stride] = low * cos - high * sin;
    out[(half + d) * stride] = high * cos + low * sin;
  }
}

}  // namespace

Program::Program(std::shared_ptr<Processor> processor, int max_tokens, int max_outputs)
    : processor_(std::move(processor)), max_tokens_(max_tokens), max_outputs_(max_outputs) {
  require(max_tokens > 0 && max_outputs > 0, "a program needs room for a token and an output");
}

Buffer Program::buffer(int width, bool per_output) {
  require(width > 0 && width < (1 << 28), "a buffer's width is out of range");
  auto slot = std::find_if(slots_.begin(), slots_.end(), [&](const Slot& other) {
    return other.claim.expired() && other.buffer.width == width &&
           other.buffer.per_output == per_output;
  });
  if (slot == slots_.end()) {
    // The extra vector also keeps rows from falling into the same cache sets.
    const size_t stride = round_up(width, kPanelColumns) + kMaxLanes;
    const size_t rows = per_output ? max_outputs_ : max_tokens_;
    auto pages = std::make_unique<Pages>(rows * stride * sizeof(float));
    const Buffer fresh{nullptr, pages->as<float>(), width, stride, per_output};
    slot = slots_.insert(slot, Slot{std::move(pages), fresh, {}});
  }
  Buffer claimed = slot->buffer;
  slot->claim = claimed.claim = std::make_shared<char>();
  return claimed;
}

Buffer Program::own(const Buffer& buffer) const {
  const auto claims = [&](const Slot& slot) { return slot.claim.lock() == buffer.claim; };
  require(std::any_of(slots_.begin(), slots_.end(), claims), "a buffer is of another program");
  return buffer.view();
}

int Program::capacity(const Buffer& buffer) const {
  return own(buffer).per_output ? max_outputs_ : max_tokens_;
}

template <class Body>
void Program::record_rowwise(const Buffer& like, Body body) {
  const int run = divide_up(kRowwiseTaskFloats, like.width);
  ops_.push_back([this, like = like.view(), run, body](const Batch& batch) {
    const int rows = like.rows(batch);
    processor_->pool.run(divide_up(rows, run), [&](int task, int) {
      for (int row = task * run; row < std::min(rows, (task + 1) * run); ++row) body(batch, row);
    });
  });
}

Buffer Program::embed(std::shared_ptr<Matrix> tokens, std::shared_ptr<Matrix> positions) {
  require(!positions || positions->inputs == tokens->inputs, "the embeddings differ in width");
  token_limit_ = std::min<int64_t>(token_limit_, tokens->outputs);
  if (positions) position_limit_ = std::min<int64_t>(position_limit_, positions->outputs);
  const Buffer result = buffer(tokens->inputs, false);
  record_rowwise(result, [=, out = result.view()](const Batch& batch, int row) {
    std::fill_n(out.row(row), out.width, 0.0f);
    tokens->add_output_to(batch.token_ids[row], out.row(row));
    if (positions) positions->add_output_to(batch.positions[row], out.row(row));
  });
  return result;
}

Buffer Program::linear(const Buffer& x, std::shared_ptr<Matrix> matrix) {
  require(x.width == matrix->inputs, "the input's width is not the matrix's");
  const Buffer result = buffer(matrix->outputs, x.per_output);
  const int most_rows = int(round_up(divide_up(kLinearTaskFloats, x.width), kLinearRowUnit));
  ops_.push_back([this, matrix, most_rows, in = own(x), out = result.view()](const Batch& batch) {
    const int64_t rows = in.rows(batch);
    const int bands = divide_up(int(rows), most_rows), panels = matrix->panels();
    processor_->pool.run(bands * panels, [&](int task, int) {
      const int band = task / panels, panel = task % panels;
      const int first = int(rows * band / bands), end = int(rows * (band + 1) / bands);
      processor_->kernels.linear({in.row(first), in.stride, end - first, in.width, matrix->type,
                                  matrix->panel(panel), matrix->panel_bias(panel),
                                  out.row(first) + panel * kPanelColumns, out.stride});
    });
  });
  return result;
}

Buffer Program::add_norm(const Buffer* update, const Buffer& residual, const Norm& norm) {
  const size_t width = residual.width;
  require(norm.weight.size() == width && (norm.bias.empty() || norm.bias.size() == width),
          "the norm's width is not the residual's");
  require(!update || (update->width == residual.width && update->per_output == residual.per_output),
          "the update's shape is not the residual's");
  const Buffer result = buffer(residual.width, residual.per_output);
  const Buffer added = update ? own(*update) : Buffer{};  // whose rows are all null
  record_rowwise(result, [this, norm, added, sum = own(residual), out = result.view()](
                             const Batch&, int row) {
    processor_->kernels.add_norm({added.row(row), sum.row(row), out.row(row), norm.weight.data(),
                                  norm.bias.empty() ? nullptr : norm.bias.data(), out.width,
                                  norm.eps, norm.centered});
  });
  return result;
}

Buffer Program::activate(const Buffer& x, Activation kind, bool gated) {
  require(!gated || x.width % 2 == 0, "a gated activation needs two halves");
  const Buffer result = buffer(gated ? x.width / 2 : x.width, x.per_output);
  record_rowwise(x, [this, kind, gated, in = own(x), out = result.view()](const Batch&, int row) {
    const float* up = gated ? in.row(row) + out.width : nullptr;
    processor_->kernels.activate(kind, in.row(row), up, out.row(row), out.width);
  });
  return result;
}

Buffer Program::select_outputs(const Buffer& x) {
  require(!x.per_output, "the outputs are selected already");
  const Buffer result = buffer(x.width, true);
  record_rowwise(result, [in = own(x), out = result.view()](const Batch& batch, int row) {
    std::copy_n(in.row(batch.outputs[row]), in.width, out.row(row));
  });
  return result;
}

Buffer Program::rotation(std::vector<double> frequencies) {
  const int half = int(frequencies.size());
  const Buffer result = buffer(2 * half, false);
  record_rowwise(result, [=, out = result.view()](const Batch& batch, int row) {
    for (int d = 0; d < half; ++d) {
      const double angle = batch.positions[row] * frequencies[d];
      out.row(row)[d] = float(std::cos(angle));
      out.row(row)[half + d] = float(std::sin(angle));
    }
  });
  return result;
}

int Program::query_heads(const Buffer& qkv, const KvCache& cache) {
  const int heads = qkv.width / cache.head_dim - 2 * cache.heads;
  require(!qkv.per_output && qkv.width % cache.head_dim == 0 && heads > 0 &&
              heads % cache.heads == 0,
          "the queries, keys and values do not fit the cache's heads");
  block_limit_ = std::min<int64_t>(block_limit_, cache.blocks);
  return heads;
}

void Program::rotate_and_store(const Buffer& qkv, const Buffer* rotation,
                               std::shared_ptr<KvCache> cache) {
  const int heads = query_heads(qkv, *cache), dim = cache->head_dim;
  require(!rotation || (rotation->width == dim && dim % 2 == 0 && !rotation->per_output),
          "the rotation's width is not the head size");
  const Buffer turns = rotation ? own(*rotation) : Buffer{};
  record_rowwise(qkv, [=, in = own(qkv)](const Batch& batch, int row) {
    const float* turn = turns.row(row);
    float* queries = in.row(row);
    for (int h = 0; turn && h < heads; ++h) {
      rotate(queries + h * dim, turn, dim / 2, queries + h * dim, 1);
    }
    const int slot = batch.positions[row] % kBlockTokens;
    for (int h = 0; h < cache->heads; ++h) {
      const float* key = queries + (heads + h) * dim;
      float* stored = cache->head(batch.token_blocks[row], h);
      if (turn) {
        rotate(key, turn, dim / 2, stored + slot, kBlockTokens);
      } else {
        for (int d = 0; d < dim; ++d) stored[d * kBlockTokens + slot] = key[d];
      }
      std::copy_n(key + cache->heads * dim, dim,
                  stored + dim * kBlockTokens + slot * cache->padded_dim());
    }
  });
}

Buffer Program::attention(const Buffer& qkv, std::shared_ptr<KvCache> cache, float scale) {
  const int heads = query_heads(qkv, *cache), dim = cache->head_dim;
  const int group = heads / cache->heads, run = divide_up(kAttentionTaskRows, group);
  const Buffer result = buffer(heads * dim, false);
  ops_.push_back([=, in = own(qkv), out = result.view()](const Batch& batch) {
    std::vector<Span> pieces;
    for (const Span& span : batch.spans) {
      for (int done = 0; done < span.tokens; done += run) {
        pieces.push_back({span.first_token + done, std::min(run, span.tokens - done),
                          span.first_position + done, span.first_block});
      }
    }
    processor_->reserve_scratch(size_t(run) * group * 2 * (cache->padded_dim() + kMaxLanes));
    processor_->pool.run(int(pieces.size()) * cache->heads, [&](int task, int thread) {
      const Span& piece = pieces[task % pieces.size()];
      const int head = int(task / pieces.size()), column = head * group * dim;
      processor_->kernels.attention(
          {in.row(piece.first_token) + column, in.stride, out.row(piece.first_token) + column,
           out.stride, piece.tokens, piece.first_position, group, dim, cache->padded_dim(), scale,
           cache->head(0, head), cache->block_stride(), &batch.blocks[piece.first_block],
           processor_->scratch(thread)});
    });
  });
  return result;
}

void Program::run(const Batch& batch) {
  const int64_t tokens = batch.token_ids.size();
  require(int64_t(batch.positions.size()) == tokens, "the spans do not cover the tokens");
  require(tokens <= max_tokens_, "the batch has more tokens than the program has room for");
  require(int64_t(batch.outputs.size()) <= max_outputs_, "the batch has too many outputs");
  require(all_below(batch.outputs, tokens), "an output is not one of the batch's tokens");
  require(all_below(batch.token_ids, token_limit_), "a token id is outside the vocabulary");
  require(all_below(batch.positions, position_limit_), "a position is past the learned ones");
  require(all_below(batch.blocks, block_limit_), "a block is outside the cache");
  std::lock_guard lock(processor_->in_use);
  for (const auto& op : ops_) op(batch);
}

}  // namespace headrace
