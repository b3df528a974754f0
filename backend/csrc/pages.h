// Zeroed memory straight from the kernel. It takes no room until it is touched.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

#include "kernels.h"

#ifdef HEADRACE_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace headrace {

// AddressSanitizer takes all mapped memory for valid, so it is told of margins around a buffer.
#ifdef HEADRACE_ASAN
constexpr size_t kMarginBytes = 1 << 20;
inline void forbid(char* start, char* end) { __asan_poison_memory_region(start, end - start); }
inline void allow(char* start, char* end) { __asan_unpoison_memory_region(start, end - start); }
#else
constexpr size_t kMarginBytes = 0;
inline void forbid(char*, char*) {}
inline void allow(char*, char*) {}
#endif

class Pages {
 public:
  explicit Pages(size_t bytes)
      : bytes_(bytes), mapped_(round_up(bytes, kHugePage) + kHugePage + 2 * kMarginBytes) {
    base_ = static_cast<char*>(mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (base_ == MAP_FAILED) throw std::bad_alloc();
    mark_margins(forbid);
#ifdef MADV_HUGEPAGE
    // Streaming through small pages is limited by the TLB. Only whole huge pages are asked for,
    // so that a small buffer stays small.
    madvise(as<char>(), bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  }
  ~Pages() {
    mark_margins(allow);
    munmap(base_, mapped_);
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(round_up(reinterpret_cast<uintptr_t>(base_) + kMarginBytes, kHugePage));
  }

 private:
  void mark_margins(void (*mark)(char*, char*)) const {
    mark(base_, as<char>());
    mark(as<char>() + bytes_, base_ + mapped_);
  }

  static constexpr size_t kHugePage = 2 << 20;
  size_t bytes_, mapped_;
  char* base_;
};

}  // namespace headrace
