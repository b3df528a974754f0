#include "processor.h"

#include <algorithm>

#include "require.h"

namespace headrace {
namespace isa {
extern const Kernels portable, avx2, avx512, avx512_vnni;
extern const Product avx512_bf16;
}
namespace {

// Where margins are watched, each matrix needs its own.
constexpr size_t kArenaBytes = kMarginBytes ? 0 : 256 << 20;

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
        found.push_back(&isa::avx512_vnni);
      }
      found.push_back(&isa::avx512);
    }
    found.push_back(&isa::avx2);
  }
#endif
  found.push_back(&isa::portable);
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : runnable_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

// Every processor with these instructions has VNNI, so they go with that set.
const Product* bfloat16_beside([[maybe_unused]] const Kernels& kernels) {
#if defined(__x86_64__)
  if (&kernels == &isa::avx512_vnni && __builtin_cpu_supports("avx512bf16")) return &isa::avx512_bf16;
#endif
  return nullptr;
}

int checked_threads(int threads) {
  require(threads >= 1 && threads <= 4096, "there must be from 1 to 4096 threads");
  return threads;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : runnable_kernels()) names.push_back(kernels->name);
  return names;
}

Processor::Processor(const std::string& instruction_set, int threads)
    : kernels(kernels_named(instruction_set)),
      pool(checked_threads(threads)),
      bfloat16_(bfloat16_beside(kernels)) {}

Product Processor::product(WeightType type) const {
  if (is_integer(type)) return kernels.integers.product;
  if (type != WeightType::bf16_pairs) return {kernels.linear, nullptr};
  require(bfloat16_, "this instruction set does not multiply bfloat16");
  return *bfloat16_;
}

std::shared_ptr<char> Processor::allocate(size_t bytes) {
  bytes = round_up(bytes, 64);
  if (arena_used_ + bytes > arena_size_) {
    const size_t size = std::max(bytes, kArenaBytes);
    arena_ = std::make_shared<Pages>(size);
    arena_size_ = size;
    arena_used_ = 0;
  }
  char* start = arena_->as<char>() + arena_used_;
  arena_used_ += bytes;
  return {arena_, start};
}

void Processor::reserve_scratch(size_t floats) {
  floats = round_up(floats, kMaxLanes);
  if (floats <= scratch_floats_) return;
  scratch_ = std::make_unique<Pages>(floats * sizeof(float) * pool.size());
  scratch_floats_ = floats;
}

}  // namespace headrace
