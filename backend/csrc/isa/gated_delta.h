// The gated delta rule, for one value head of one sequence:
//
//   state = decay * state;  delta = beta * (value - key . state);  state += key x delta;  query . state
//
// A block keeps the state from before its first token, and its tokens' keys and deltas. Those are
// folded into the state only as the next block opens. So a decode reads the state without writing
// it, a token can be computed anew, and the sums do not depend on where chunks end.
#pragma once

#include "rowwise.h"
#include "small_product.h"

namespace headrace {
namespace {

// Products of decays would otherwise become subnormal numbers, which are slow.
HEADRACE_INLINE float faded(float share) { return share < 1e-18f ? 0 : share; }

// Gives what is left, after the token in slot `last`, of the state; and in `shares`, of each delta.
HEADRACE_INLINE float fade_until(const float* decays, int last, float* shares) {
  float left = 1;
  for (int slot = last; slot >= 0; --slot) shares[slot] = left, left = faded(left * decays[slot]);
  return left;
}

HEADRACE_INLINE float squares_of(const float* x, int count) {
  Vec squares{};
  for (int i = 0; i < count; i += kLanes) squares = multiply_add(load(x + i), load(x + i), squares);
  return sum_of(squares);
}

// `before` may be `block` itself. If it is a snapshot of this very position, it has the same index.
void open_block(const StateLayout& at, const float* before, float* block, int index, float* scratch) {
  const size_t state_bytes = at.deltas * sizeof(float), history = (at.taps - 1) * at.channels;
  if (index == 0) {
    std::memset(block, 0, state_bytes);
    std::memset(block + at.inputs, 0, history * sizeof(float));
  } else if (before[at.index] == index) {
    std::memmove(block, before, state_bytes);
    std::memmove(block + at.inputs, before + at.inputs, history * sizeof(float));
  } else {
    float shares[kBlockTokens];
    const float left = fade_until(before + at.decays, kBlockTokens - 1, shares);
    for (int slot = 0; slot < kBlockTokens; ++slot) {
      for (int d = slot * at.values; d < (slot + 1) * at.values; d += kLanes) {
        store(scratch + d, load(before + at.deltas + d) * shares[slot]);
      }
    }
    const size_t line = at.line;
    small_product(at.key_dim, {before + at.values, line, 1},
                  {scratch, size_t(at.values), kBlockTokens, at.values}, block, line,
                  [=](int row, int column) { return load(before + row * line + column) * left; });
    std::memmove(block + at.inputs, before + at.inputs + kBlockTokens * at.channels,
                 history * sizeof(float));
  }
  block[at.index] = float(index);
}

// Stores a token's inputs, and writes its query, key and value side by side.
void convolve(const DeltaTask& task, int token, int slot, float* block, float* out) {
  const StateLayout& at = task.layout;
  float *window = block + at.inputs + slot * at.channels, *own = window + (at.taps - 1) * at.channels;
  const size_t row = token * task.stride;
  std::memcpy(own, task.queries + row, at.key_dim * sizeof(float));
  std::memcpy(own + at.keys, task.keys + row, at.key_dim * sizeof(float));
  std::memcpy(own + 2 * at.keys, task.values + row, at.value_dim * sizeof(float));
  for (int d = 0; d < at.channels; d += kLanes) {
    Vec sum{};
    for (int i = d; i < at.taps * at.channels; i += at.channels) {
      sum = multiply_add(load(task.convolution + i), load(window + i), sum);
    }
    store(out + d, times_sigmoid(sum, sum));
  }
  const float scales[] = {1 / __builtin_sqrtf((squares_of(out, at.keys) + 1e-6f) * at.key_dim),
                          1 / __builtin_sqrtf(squares_of(out + at.keys, at.keys) + 1e-6f)};
  for (int d = 0; d < 2 * at.keys; d += kLanes) store(out + d, load(out + d) * scales[d >= at.keys]);
  for (int d = 0; d < at.key_dim; ++d) block[d * at.line + at.values + slot] = out[at.keys + d];
}

// `read` has the query's products with the state and the block's keys, and a line on, the key's.
void answer(const DeltaTask& task, int token, int slot, float* block, const float* value, float* read) {
  const StateLayout& at = task.layout;
  const float rate = task.rates[token * task.gate_stride] + task.rate_bias;
  const float softplus = rate > 20 ? rate : __builtin_log1pf(__builtin_expf(rate));
  const float beta = 1 / (1 + __builtin_expf(-task.betas[token * task.gate_stride]));
  block[at.decays + slot] = faded(__builtin_expf(-task.rate_scale * softplus));

  float shares[kBlockTokens];
  const float left = fade_until(block + at.decays, slot, shares);
  const size_t line = at.line;
  float* overlaps = read + at.values;
  for (int i = 0; i < slot; ++i) overlaps[i] *= shares[i], overlaps[line + i] *= shares[i];
  small_product(2, {overlaps, line, 1}, {block + at.deltas, size_t(at.values), slot, at.values}, read,
                line, [=](int row, int column) { return load(read + row * line + column) * left; });
  for (int d = 0; d < at.values; d += kLanes) {
    const Vec delta = (load(value + d) - load(read + line + d)) * beta;
    store(block + at.deltas + slot * at.values + d, delta);
    store(read + d, multiply_add(splat(overlaps[slot]), delta, load(read + d)));
  }

  const float scale = 1 / __builtin_sqrtf(squares_of(read, at.values) / at.value_dim + task.eps);
  for (int d = 0; d < at.value_dim; d += kLanes) {
    const int count = at.value_dim - d;
    const Vec gate = load_up_to(task.gates + token * task.stride + d, count, 0);
    const Vec normed = load(read + d) * scale * load_up_to(task.norm + d, count, 0);
    store_up_to(task.out + token * task.out_stride + d, count, normed * times_sigmoid(gate, gate));
  }
}

void gated_delta(const DeltaTask& task) {
  const StateLayout& at = task.layout;
  float *mixed = task.scratch, *pairs = mixed + kBlockTokens * at.channels;
  float* reads = pairs + 2 * kBlockTokens * at.keys;
  const int32_t* entry = task.blocks;
  for (int token = 0; token < task.tokens; ++entry) {
    const int position = task.first_position + token, first = position % kBlockTokens;
    const int count = smaller(kBlockTokens - first, task.tokens - token);
    float* block = task.head + *entry * task.block_stride;
    const float* source = first || !position ? block : task.head + entry[-1] * task.block_stride;
    // The products below walk down columns, which the processor does not fetch ahead by itself.
    for (int i = 0; !token && position && i < at.decays; i += kMaxLanes) {
      __builtin_prefetch(source + i, 0, 2);
    }
    if (first == 0) open_block(at, source, block, position / kBlockTokens, task.scratch);
    for (int i = 0; i < count; ++i) {
      convolve(task, token + i, first + i, block, mixed + i * at.channels);
      std::memcpy(pairs + 2 * i * at.keys, mixed + i * at.channels, 2 * at.keys * sizeof(float));
    }
    small_product(2 * count, {pairs, size_t(at.keys), 1}, {block, size_t(at.line), at.key_dim, at.line},
                  reads, at.line, FromZero{});
    for (int i = 0; i < count; ++i, ++token) {
      answer(task, token, first + i, block, mixed + i * at.channels + 2 * at.keys,
             reads + 2 * i * at.line);
    }
  }
}

}  // namespace
}  // namespace headrace
