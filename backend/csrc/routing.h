// Which experts a row goes to, and how much each counts.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "require.h"

namespace headrace {

struct Choice {
  int expert;
  float weight;
  int place;  // its row once all are sorted by expert
};

// As ops.interface.Routing, with the numbers that a model may have learned for each expert.
struct Routing {
  static constexpr int kMostExperts = 4096;

  int top_k;
  bool renormalizes, sigmoid;
  int groups, top_groups;
  float scale;
  std::vector<float> biases, scales;

  void check(int experts) const {
    require(experts <= kMostExperts, "there are too many experts");
    require(top_groups > 0 && top_groups <= groups && experts % groups == 0 && top_k > 0 &&
                top_k <= experts / groups * top_groups,
            "the routing is wrong");
    for (const auto* each : {&biases, &scales}) {
      require(each->empty() || int(each->size()) == experts,
              "the routing needs a number for each expert");
    }
  }

  // With a NaN, the weights are NaN.
  void choose(const float* logits, int experts, Choice* chosen) const {
    const auto sigmoid_of = [&](int expert) { return 1 / (1 + std::exp(-logits[expert])); };
    float merits[kMostExperts];
    for (int i = 0; i < experts; ++i) {
      merits[i] = (sigmoid ? sigmoid_of(i) : logits[i]) + (biases.empty() ? 0 : biases[i]);
    }
    if (top_groups < groups) keep_best_groups(merits, experts / groups);
    best(merits, experts, top_k, chosen);

    const float peak = logits[chosen[0].expert];
    const auto score = [&](int i) { return sigmoid ? sigmoid_of(i) : std::exp(logits[i] - peak); };
    float total = renormalizes ? 1e-20f : sigmoid;
    for (int i = 0; i < (renormalizes ? top_k : sigmoid ? 0 : experts); ++i) {
      total += score(renormalizes ? chosen[i].expert : i);
    }
    for (Choice* each = chosen; each < chosen + top_k; ++each) {
      each->weight =
          score(each->expert) / total * (scales.empty() ? scale : scale * scales[each->expert]);
    }
  }

 private:
  // The highest first, and of equals the lowest index.
  static void best(const float* merits, int count, int wanted, Choice* chosen) {
    for (int index = 0; index < count; ++index) {
      int at = std::min(index, wanted);
      for (; at > 0 && merits[index] > merits[chosen[at - 1].expert]; --at) {
        if (at < wanted) chosen[at] = chosen[at - 1];
      }
      if (at < wanted) chosen[at].expert = index;
    }
  }

  void keep_best_groups(float* merits, int size) const {
    float sums[kMostExperts];
    Choice ranked[kMostExperts];
    for (int group = 0; group < groups; ++group) {
      const float* own = merits + group * size;
      best(own, size, std::min(size, 2), ranked);
      sums[group] = own[ranked[0].expert] + (size > 1 ? own[ranked[1].expert] : 0);
    }
    best(sums, groups, groups, ranked);
    for (int i = top_groups; i < groups; ++i)
      std::fill_n(merits + ranked[i].expert * size, size, -INFINITY);
  }
};

}  // namespace headrace
