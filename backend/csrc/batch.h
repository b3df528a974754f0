// One step's ragged batch. It copies and checks what Python passed, so that ops can trust it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels.h"
#include "pages.h"
#include "require.h"

namespace headrace {

// Consecutive tokens of one sequence.
struct Span {
  int first_token;  // index in the batch
  int tokens;
  int first_position;
  size_t first_block;  // index in Batch::blocks of the sequence's block 0
};

struct Batch {
  std::vector<int32_t> token_ids, positions;
  std::vector<int32_t> token_blocks;  // the block that each token is stored in
  std::vector<int32_t> outputs;       // the tokens whose logits are wanted
  std::vector<int32_t> blocks;
  std::vector<Span> spans;

  void add_span(int first_position, int tokens, const int32_t* table_row, size_t table_width) {
    require(first_position >= 0 && tokens > 0, "a span needs a position and at least one token");
    require(positions.size() + tokens <= token_ids.size(), "the spans hold too many tokens");
    const int64_t end = int64_t(first_position) + tokens;
    require(end <= int64_t(table_width) * kBlockTokens && end < INT32_MAX / 2,
            "a span ends past its block table");
    const Span span{int(positions.size()), tokens, first_position, blocks.size()};
    spans.push_back(span);
    blocks.insert(blocks.end(), table_row, table_row + divide_up(int(end), kBlockTokens));
    for (int position = first_position; position < end; ++position) {
      positions.push_back(position);
      token_blocks.push_back(blocks[span.first_block + position / kBlockTokens]);
    }
  }
};

inline bool all_below(const std::vector<int32_t>& values, int64_t limit) {
  return std::all_of(values.begin(), values.end(),
                     [&](int32_t value) { return value >= 0 && value < limit; });
}

}  // namespace headrace
