// One layer's keys and values, in blocks. Within a head of a block, the format decides.
#pragma once

#include "kernels.h"
#include "pages.h"
#include "require.h"

namespace headrace {

class KvCache {
 public:
  KvCache(const CacheFormat& format, int group, int blocks, int heads, int head_dim)
      : format(format),
        group(group),
        blocks(blocks),
        heads(heads),
        head_dim(head_dim),
        block_stride(block_bytes(format, heads, head_dim)),
        pages_(checked_bytes()) {}

  static size_t block_bytes(const CacheFormat& format, int heads, int head_dim) {
    require(heads > 0 && heads <= 4096 && head_dim > 0 && head_dim <= kMaxHeadDim,
            "a KV cache has from 1 to 4096 heads, of a size from 1 to 4096");
    return heads * format.head_bytes(int(round_up(head_dim, kMaxLanes)));
  }

  int padded_dim() const { return int(round_up(head_dim, kMaxLanes)); }
  char* head(int block, int index) const {
    return pages_.as<char>() + block * block_stride + index * (block_stride / heads);
  }

  const CacheFormat& format;
  const int group;  // whose block table it follows
  const int blocks, heads, head_dim;
  const size_t block_stride;

 private:
  size_t checked_bytes() const {
    require(group >= 0 && group < 1024, "a cache group is out of range");
    require(blocks > 0, "a KV cache must not be empty");
    return blocks * block_stride;
  }

  Pages pages_;
};

}  // namespace headrace
