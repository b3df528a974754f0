// Kernels that work on one token's row: the residual add with its norm, activations and RoPE.
#pragma once

#include "../kernels.h"
#include "vec.h"

namespace headrace {
namespace {

void add_norm(const NormTask& task) {
  const int width = task.width;
  Vec total{};
  for (int i = 0; i < width; i += kLanes) {
    Vec value = load_up_to(task.residual + i, width - i, 0);
    if (task.update) {
      value += load_up_to(task.update + i, width - i, 0);
      store_up_to(task.residual + i, width - i, value);
    }
    total += value;
  }
  const float mean = task.centered ? sum_of(total) / width : 0;
  Vec squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec value = load_up_to(task.residual + i, width - i, mean) - mean;
    squares = multiply_add(value, value, squares);
  }
  const float scale = 1.0f / __builtin_sqrtf(sum_of(squares) / width + task.eps);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    Vec value = (load_up_to(task.residual + i, left, 0) - mean) * scale;
    value *= load_up_to(task.weight + i, left, 0);
    if (task.bias) value += load_up_to(task.bias + i, left, 0);
    store_up_to(task.out + i, left, value);
  }
}

void activate(Activation kind, const float* gate, const float* up, float* out, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Vec x = load(gate + i);
    // Both are x * sigmoid(slope), since (1 + tanh(t)) / 2 is sigmoid(2t).
    const Vec slope = kind == Activation::silu ? x : (x + 0.044715f * x * x * x) * 1.59576912f;
    const Vec value = x / (1.0f + exponential(-larger(slope, splat(-87.0f))));
    store(out + i, up ? value * load(up + i) : value);
  }
}

void rotate(float* heads, int count, int head_dim, const float* rotation, int half) {
  for (int d = 0; d < half; d += kLanes) {
    const int left = half - d;
    const Vec cos = load_up_to(rotation + d, left, 0), sin = load_up_to(rotation + half + d, left, 0);
    for (int head = 0; head < count; ++head) {
      float* at = heads + head * head_dim + d;
      const Vec low = load_up_to(at, left, 0), high = load_up_to(at + half, left, 0);
      store_up_to(at, left, low * cos - high * sin);
      store_up_to(at + half, left, high * cos + low * sin);
    }
  }
}

}  // namespace
}  // namespace headrace
