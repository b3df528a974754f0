// One layer's keys and values in float, in the layout that AttentionTask describes.
#pragma once

#include "kernels.h"
#include "pages.h"
#include "require.h"

namespace headrace {

class KvCache {
 public:
  KvCache(int group, int blocks, int heads, int head_dim)
      : group(group), blocks(blocks), heads(heads), head_dim(head_dim), pages_(checked_bytes()) {}

  static size_t block_bytes(int heads, int head_dim) {
    require(heads > 0 && heads <= 4096 && head_dim > 0 && head_dim <= 4096,
            "a KV cache has from 1 to 4096 heads, of a size from 1 to 4096");
    return heads * head_floats(head_dim) * sizeof(float);
  }

  int padded_dim() const { return int(round_up(head_dim, kMaxLanes)); }
  size_t block_stride() const { return heads * head_floats(head_dim); }
  float* head(int block, int index) const {
    return pages_.as<float>() + block * block_stride() + index * head_floats(head_dim);
  }

  const int group;  // whose block table it follows
  const int blocks, heads, head_dim;

 private:
  static size_t head_floats(int head_dim) {
    return kBlockTokens * (head_dim + round_up(head_dim, kMaxLanes));
  }
  size_t checked_bytes() const {
    require(group >= 0 && group < 1024, "a cache group is out of range");
    require(blocks > 0, "a KV cache must not be empty");
    return blocks * block_bytes(heads, head_dim);
  }

  Pages pages_;
};

}  // namespace headrace
