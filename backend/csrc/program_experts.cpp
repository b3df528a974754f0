// The ops of a mixture of experts. Rows are sorted by expert, so that a step reads each expert that
// it uses once, and no other. A row's arithmetic is the same whoever else chose its experts.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "program.h"

namespace headrace {

Buffer Program::mix_experts(const Buffer& x, const Buffer& logits, const Matrices& up,
                            const Matrices& down, const Routing& routing, Activation kind) {
  const int experts = logits.width, top_k = routing.top_k;
  require(int(up.size()) == experts && int(down.size()) == experts && are_alike(up) && are_alike(down),
          "each logit needs an expert, all of one shape and format");
  routing.check(experts);
  require(x.per_output == logits.per_output, "the logits are of other rows");
  require(up[0]->inputs == x.width && up[0]->outputs == 2 * down[0]->inputs,
          "the experts' widths do not fit");
  const Buffer router = own(logits), sorted = claim(x.width, x.per_output, top_k);
  const auto choices = std::make_shared<std::vector<Choice>>();
  // Where each expert's rows start, and where the last one's end.
  const auto bounds = std::make_shared<std::vector<int>>(experts + 1);

  ops_.push_back([=](const Batch& batch) { choices->resize(size_t(router.rows(batch)) * top_k); });
  record_rowwise(x, [=](const Batch&, int row) {
    routing.choose(router.row(row), experts, &(*choices)[size_t(row) * top_k]);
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

void Program::add_gated(const Buffer& sum, const Buffer& x, const Buffer* gate, float scale) {
  require_unsealed();
  require(x.width == sum.width && x.per_output == sum.per_output &&
              (!gate || gate->per_output == x.per_output),
          "the shapes to add differ");
  const Buffer logits = gate ? own(*gate) : Buffer{};
  record_rowwise(sum, [=, in = own(x), out = own(sum)](const Batch&, int row) {
    const float share = logits.data ? 1 / (1 + std::exp(-*logits.row(row))) : 1;
    for (int at = 0; at < out.width; ++at) {
      out.row(row)[at] = (out.row(row)[at] + share * in.row(row)[at]) * scale;
    }
  });
}

}  // namespace headrace
