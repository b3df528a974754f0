// Zeroed memory straight from the kernel. It takes no room until it is touched.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

namespace headrace {

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
constexpr int divide_up(int value, int unit) { return (value + unit - 1) / unit; }

class Pages {
 public:
  explicit Pages(size_t bytes) : mapped_(round_up(bytes, kHugePage) + kHugePage) {
    base_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    // Streaming through small pages is limited by the TLB. Only whole huge pages are asked for,
    // so that a small buffer stays small.
    madvise(as<char>(), bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  }
  ~Pages() { munmap(base_, mapped_); }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(round_up(reinterpret_cast<uintptr_t>(base_), kHugePage));
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  size_t mapped_;
  void* base_;
};

}  // namespace headrace
