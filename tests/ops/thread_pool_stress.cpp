// Drives the thread pool for scripts/sanitize.sh. Tasks use plain memory, so ThreadSanitizer
// reports any handover that the pool does not order.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "thread_pool.h"

namespace {

void check(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", fault);
  std::exit(1);
}

void outlast_the_spinning() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

// Gives the number of tasks that the workers took.
int run_ops(int threads, int ops, std::mt19937& random) {
  headrace::ThreadPool pool(threads);
  std::vector<int> tasks_by_thread(threads);
  for (int op = 0; op < ops; ++op) {
    std::vector<int> calls(random() % 40);
    const int slow_task = random() % 400;
    pool.run(int(calls.size()), [&](int task, int thread) {
      if (task == slow_task) outlast_the_spinning();
      ++calls[task];
      ++tasks_by_thread[thread];
    });
    for (int count : calls) check(count == 1, "a task did not run exactly once");
    if (random() % 50 == 0) outlast_the_spinning();
  }
  int shared = 0;
  for (int thread = 1; thread < threads; ++thread) shared += tasks_by_thread[thread];
  return shared;
}

}  // namespace

int main() {
  std::mt19937 random(0);
  for (int threads : {2, 3, 8}) {
    check(run_ops(threads, 3000, random) > 0, "the workers took no task");
    // Pools that end while their workers are starting, spinning or asleep.
    for (int pool = 0; pool < 60; ++pool) run_ops(threads, pool % 4, random);
  }
}
