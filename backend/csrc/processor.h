// What all ops of one engine share: an instruction set, threads, and memory for weights.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernels.h"
#include "pages.h"
#include "thread_pool.h"

namespace headrace {

// The instruction sets that this machine can run, fastest first.
std::vector<std::string> instruction_sets();

class Processor {
 public:
  Processor(const std::string& instruction_set, int threads);

  const Format& format(const std::string& name) const;
  const CacheFormat& cache_format(const std::string& name) const;

  // Small matrices lie side by side, so that they too are on huge pages.
  std::shared_ptr<char> allocate(size_t bytes);

  // Gives each thread at least this many floats, at scratch(thread).
  void reserve_scratch(size_t floats);
  float* scratch(int thread) const { return scratch_->as<float>() + thread * scratch_floats_; }
  // And all of them together this many, at shared().
  void reserve_shared(size_t floats);
  float* shared() const { return shared_->as<float>(); }

  const Kernels& kernels;
  std::map<std::string, const Format*> formats;
  ThreadPool pool;
  // Held around any of the above, since callers have released the GIL. A pause may call back in.
  std::recursive_mutex in_use;

 private:
  std::shared_ptr<Pages> arena_;
  size_t arena_used_ = 0, arena_size_ = 0;
  std::map<std::string, const CacheFormat*> cache_formats_;
  std::unique_ptr<Pages> scratch_, shared_;
  size_t scratch_floats_ = 0, shared_floats_ = 0;
};

}  // namespace headrace
