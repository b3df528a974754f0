#include "thread_pool.h"

#include <chrono>
#include <utility>

namespace headrace {
namespace {

// Long enough to bridge the gap between two steps, short enough to leave the cores to others.
constexpr std::chrono::microseconds kSpinTime{400};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Ready>
void ThreadPool::Signal::wait(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 128; ++spin) {
      if (ready()) return;
      relax();
    }
    std::this_thread::yield();  // the thread we wait for may be queued on this very core
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  woken_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  { std::lock_guard lock(mutex_); }  // a sleeper holds this from its last check until it sleeps
  woken_.notify_all();
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run_timed(int tasks, const std::function<void(int)>& body) {
  auto start = std::chrono::steady_clock::now();
  std::vector<double>& seconds = task_seconds->emplace_back(tasks);
  for (int task = 0; task < tasks; ++task) {
    body(task);
    const auto end = std::chrono::steady_clock::now();
    seconds[task] = std::chrono::duration<double>(end - std::exchange(start, end)).count();
  }
}

void ThreadPool::share_out(int tasks) {
  unfinished_ = tasks;
  const auto boundary = [&](int64_t share) {
    return int32_t((tasks * share + size() - 1) / size());
  };
  for (int share = 0; share < size(); ++share) {
    shares_[share].range.store({boundary(share), boundary(share + 1)}, std::memory_order_release);
  }
  ++generation_;
  started_.notify();
  work(0);
  finished_.wait([&] { return unfinished_ == 0; });
}

int ThreadPool::claim(int share, bool own) {
  std::atomic<Range>& range = shares_[share].range;
  Range seen = range.load(std::memory_order_relaxed);
  while (seen.next < seen.end) {
    const Range rest = own ? Range{seen.next + 1, seen.end} : Range{seen.next, seen.end - 1};
    if (range.compare_exchange_weak(seen, rest)) return own ? seen.next : rest.end;
  }
  return -1;
}

void ThreadPool::work(int thread) {
  for (int offset = 0; offset < size(); ++offset) {
    int done = 0;
    for (int task; (task = claim((thread + offset) % size(), offset == 0)) >= 0; ++done) {
      call_(body_, task, thread);
    }
    // At once, so that the op does not wait while this thread looks through all other shares.
    if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
  }
}

void ThreadPool::serve(int thread) {
  for (uint64_t seen = 0; !stopping_;) {
    started_.wait([&] { return generation_ != seen || stopping_; });
    seen = generation_;
    work(thread);
  }
}

}  // namespace headrace
