// One recurrent layer's states, in blocks. A block has a StateLayout for each value head.
#pragma once

#include "kernels.h"
#include "pages.h"
#include "require.h"

namespace headrace {

class StateCache {
 public:
  StateCache(int group, int blocks, int key_heads, int heads, int key_dim, int value_dim, int taps)
      : layout(checked_layout(heads, key_dim, value_dim, taps)),
        group(group),
        blocks(blocks),
        key_heads(key_heads),
        heads(heads),
        pages_(checked_bytes()) {}

  static size_t block_bytes(int heads, int key_dim, int value_dim, int taps) {
    return sizeof(float) * heads * checked_layout(heads, key_dim, value_dim, taps).floats;
  }

  size_t block_stride() const { return size_t(heads) * layout.floats; }
  float* head(int index) const { return pages_.as<float>() + size_t(index) * layout.floats; }

  const StateLayout layout;
  const int group;  // whose block table it follows
  const int blocks, key_heads, heads;

 private:
  static StateLayout checked_layout(int heads, int key_dim, int value_dim, int taps) {
    for (const int size : {heads, key_dim, value_dim}) {
      require(size > 0 && size <= 1024, "a state has from 1 to 1024 heads, of a size from 1 to 1024");
    }
    require(taps > 0 && taps <= kBlockTokens, "a convolution has from 1 to 16 taps");
    return {key_dim, value_dim, taps};
  }

  size_t checked_bytes() const {
    require(group >= 0 && group < 1024, "a cache group is out of range");
    require(blocks > 0 && blocks < (1 << 24), "a cache of states is empty or too large");
    require(key_heads > 0 && heads % key_heads == 0, "the value heads must share the key heads evenly");
    return blocks * block_stride() * sizeof(float);
  }

  Pages pages_;
};

}  // namespace headrace
