// The ops of a mixture of experts. Rows are sorted by expert, so that a step reads each expert that
// it uses once, and no other. A row's arithmetic is the same whoever else chose its experts.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "program.h"

namespace headrace {
namespace {

struct Choice {
  int expert;
  float weight;
  int place;  // its row once all are sorted by expert
};

// The likeliest first, and of equals the lowest. With a NaN, the weights are NaN.
void choose(const float* logits, int experts, int top_k, bool renormalizes, Choice* chosen) {
  for (int expert = 0; expert < experts; ++expert) {
    int at = std::min(expert, top_k);
    for (; at > 0 && logits[expert] > logits[chosen[at - 1].expert]; --at) {
      if (at < top_k) chosen[at] = chosen[at - 1];
    }
    if (at < top_k) chosen[at].expert = expert;
  }
  const float peak = logits[chosen[0].expert];
  float total = 0;
  for (int i = 0; i < (renormalizes ? top_k : experts); ++i) {
    total += std::exp(logits[renormalizes ? chosen[i].expert : i] - peak);
  }
  for (int i = 0; i < top_k; ++i) chosen[i].weight = std::exp(logits[chosen[i].expert] - peak) / total;
}

bool are_alike(const Matrices& matrices) {
  return std::all_of(matrices.begin(), matrices.end(), [&](const auto& each) {
    return each && &each->format == &matrices[0]->format && each->inputs == matrices[0]->inputs &&
           each->outputs == matrices[0]->outputs && each->order().size() == matrices[0]->order().size();
  });
}

}  // namespace

Buffer Program::mix_experts(const Buffer& x, const Buffer& logits, const Matrices& up,
                            const Matrices& down, int top_k, bool renormalizes, Activation kind) {
  const int experts = logits.width;
  require(int(up.size()) == experts && int(down.size()) == experts && are_alike(up) && are_alike(down),
          "each logit needs an expert, all of one shape and format");
  require(top_k > 0 && top_k <= experts && x.per_output == logits.per_output, "the routing is wrong");
  require(up[0]->inputs == x.width && up[0]->outputs == 2 * down[0]->inputs,
          "the experts' widths do not fit");
  const Buffer router = own(logits), sorted = claim(x.width, x.per_output, top_k);
  const auto choices = std::make_shared<std::vector<Choice>>();
  // Where each expert's rows start, and where the last one's end.
  const auto bounds = std::make_shared<std::vector<int>>(experts + 1);

  ops_.push_back([=](const Batch& batch) { choices->resize(size_t(router.rows(batch)) * top_k); });
  record_rowwise(x, [=](const Batch&, int row) {
    choose(router.row(row), experts, top_k, renormalizes, &(*choices)[size_t(row) * top_k]);
  });
  ops_.push_back([=](const Batch&) {
    std::fill(bounds->begin(), bounds->end(), 0);
    for (Choice& choice : *choices) choice.place = (*bounds)[choice.expert + 1]++;
    std::partial_sum(bounds->begin(), bounds->end(), bounds->begin());
    for (Choice& choice : *choices) choice.place += (*bounds)[choice.expert];
  });
  record_rowwise(sorted, [=, in = own(x), out = sorted.view()](const Batch&, int choice) {
    std::copy_n(in.row(choice / top_k), in.width, out.row((*choices)[choice].place));
  });
  const Buffer hidden = multiply(sorted, up, bounds, kind);
  const Buffer answers = multiply(hidden, down, bounds, {});
  const Buffer result = buffer(answers.width, x.per_output);
  record_rowwise(result, [=, in = answers.view(), out = result.view()](const Batch&, int row) {
    float* __restrict sum = out.row(row);
    std::fill_n(sum, out.width, 0.0f);
    for (int i = 0; i < top_k; ++i) {
      const Choice choice = (*choices)[size_t(row) * top_k + i];
      const float* answer = in.row(choice.place);
      for (int at = 0; at < out.width; ++at) sum[at] += choice.weight * answer[at];
    }
  });
  return result;
}

void Program::add_gated(const Buffer& sum, const Buffer& x, const Buffer* gate) {
  require_unsealed();
  require(x.width == sum.width && x.per_output == sum.per_output &&
              (!gate || gate->per_output == x.per_output),
          "the shapes to add differ");
  const Buffer logits = gate ? own(*gate) : Buffer{};
  record_rowwise(sum, [=, in = own(x), out = own(sum)](const Batch&, int row) {
    const float share = logits.data ? 1 / (1 + std::exp(-*logits.row(row))) : 1;
    for (int at = 0; at < out.width; ++at) out.row(row)[at] += share * in.row(row)[at];
  });
}

}  // namespace headrace
