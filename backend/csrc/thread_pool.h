// Runs the tasks of one op on all threads, with a start-up cost well under a microsecond.
//
// Each thread works through its own run of tasks and then steals from the ends of the others.
// An op is over when its tasks are, not when all threads have shown up, so a worker that lost its
// core to Triton delays nobody. Waiting threads spin briefly and then sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(shares_.size()); }
  // Calls of `run` so far. Any thread may ask, to tell a long step from a stuck one.
  uint64_t runs() const { return runs_.load(std::memory_order_relaxed); }

  // Calls body(task, thread) for every task, and returns when all are done. The caller works
  // too. One caller at a time; `body` must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    runs_.store(runs() + 1, std::memory_order_relaxed);
    if (task_seconds) return run_timed(tasks, [&](int task) { body(task, 0); });
    if (tasks <= 1 || size() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    };
    share_out(tasks);
  }

  // While this is set, the caller runs all tasks itself and notes here what each took, op by op.
  // That shows how well more cores than this machine has could share them.
  std::vector<std::vector<double>>* task_seconds = nullptr;

 private:
  struct Range {
    int32_t next, end;
  };
  struct alignas(64) Share {
    std::atomic<Range> range{Range{0, 0}};
  };

  // A place to wait for a condition that another thread makes true.
  class Signal {
   public:
    template <class Ready>
    void wait(Ready ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable woken_;
  };

  void run_timed(int tasks, const std::function<void(int)>& body);
  void share_out(int tasks);
  void work(int thread);
  int claim(int share, bool own);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  // Read only after a task is claimed, which proves that their op is still running.
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(64) std::atomic<uint64_t> runs_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> generation_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) Signal started_;
  Signal finished_;
};

}  // namespace headrace
