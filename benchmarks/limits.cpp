// Prints what this machine can do at best: bytes read a second, and operations a second in
// float32, on 16-bit integers, on those with half of them paired by Winograd's identity, and on
// bytes. Built for the host by limits.py.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kBytes)));
using Ints = int32_t __attribute__((vector_size(kBytes)));
constexpr int kChains = 12, kRounds = 3'000'000;
int threads;

template <class Body>
double best_rate(double amount_a_thread, Body body) {
  double best = 0;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int thread = 0; thread < threads; ++thread) pool.emplace_back(body, thread);
    for (auto& each : pool) each.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount_a_thread * threads / took.count());
  }
  return best;
}

// The empty statements keep the compiler from working the loop out ahead.
#if defined(__x86_64__)
#define KEEP(value) asm volatile("" : "+x"(value))
#else
#define KEEP(value) asm volatile("" : "+w"(value))
#endif

template <class Vector, class Step>
double arithmetic(int products, Step step) {
  return best_rate(2.0 * products * kChains * kRounds, [&](int) {
    Vector sums[kChains] = {}, factor = {};
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vector& sum : sums) {
        KEEP(factor);
        sum = step(sum, factor);
        KEEP(sum);
      }
    }
  });
}

int main(int, char** arguments) {
  threads = std::atoi(arguments[1]);
  const size_t share = (size_t{512} << 20) / threads / 4096 * 4096;
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, size_t{514} << 20));
  madvise(memory, share * threads, MADV_HUGEPAGE);
  std::memset(memory, 1, share * threads);
  const double read = best_rate(share, [&](int thread) {
    Ints sum = {};
    // Two streams, each fetched ahead, keep more reads in flight than one.
    for (const char *at = memory + thread * share, *end = at + share / 2; at < end; at += 64) {
      for (const char* line : {at, at + share / 2}) {
        __builtin_prefetch(line + 3072, 0, 2);
        sum += *reinterpret_cast<const Ints*>(line);
      }
    }
    KEEP(sum);
  });
  const double floats = arithmetic<Floats>(kBytes / 4, [](Floats s, Floats f) { return s + f * f; });
  double words = floats, paired = floats, bytes = floats;
#if defined(__AVX512VNNI__)
  words = arithmetic<Ints>(32, [](Ints s, Ints f) {
    asm("vpdpwssd %1, %1, %0" : "+v"(s) : "v"(f));
    return s;
  });
  paired = arithmetic<Ints>(128, [](Ints s, Ints f) {
    Ints a, b;
    asm volatile("vpaddw %2, %2, %0\nvpaddw %2, %2, %1" : "=&v"(a), "=&v"(b) : "v"(f));
    asm("vpdpwssd %1, %2, %0\nvpdpwssd %3, %3, %0\nvpdpwssd %3, %3, %0"
        : "+v"(s)
        : "v"(a), "v"(b), "v"(f));
    return s;
  });
  bytes = arithmetic<Ints>(64, [](Ints s, Ints f) {
    asm("vpdpbusd %1, %1, %0" : "+v"(s) : "v"(f));
    return s;
  });
#elif defined(__AVX2__)
  words = arithmetic<__m256i>(
      16, [](__m256i s, __m256i f) { return _mm256_add_epi32(s, _mm256_madd_epi16(f, f)); });
  bytes = arithmetic<__m256i>(
      32, [](__m256i s, __m256i f) { return _mm256_add_epi16(s, _mm256_maddubs_epi16(f, f)); });
#endif
  std::printf("%g %g %g %g %g\n", read, floats, words, paired, bytes);
}
