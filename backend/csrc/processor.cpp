#include "processor.h"

#include <algorithm>
#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "require.h"

namespace headrace {
namespace isa {
extern const Kernels portable, avx2, avx512;
extern const Formats portable_integers, avx2_integers, avx_vnni_integers, avx512_integers,
    vnni_integers, winograd, avx512_bf16, amx, neon_dot_integers;
}  // namespace isa
namespace {

// Where margins are watched, each matrix needs its own.
constexpr size_t kArenaBytes = kMarginBytes ? 0 : 256 << 20;

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  std::vector<Formats> formats;  // beside the kernels' own; of two with one name, the later counts
};

#ifdef HEADRACE_NEWER_SETS
// Linux lets a process use AMX only if it asks, and refuses where the processor has none.
bool may_use_amx() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}
#endif

// The table of formats by instruction set, for those that this machine has, fastest first.
std::vector<InstructionSet> runnable() {
  std::vector<InstructionSet> found{{"portable", &isa::portable, {isa::portable_integers}}};
  [[maybe_unused]] const auto add = [&](InstructionSet set) { found.insert(found.begin(), set); };
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  // Every processor with AVX2 and FMA has F16C too.
  if (!HAS("avx2") || !HAS("fma")) return found;
  add({"avx2", &isa::avx2, {isa::avx2_integers}});
#ifdef HEADRACE_NEWER_SETS
  // AVX-VNNI, by its bit, since some compilers have no name for it.
  if (unsigned a, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4) {
    add({"avx_vnni", &isa::avx2, {isa::avx_vnni_integers}});
  }
#endif
  if (!HAS("avx512f") || !HAS("avx512dq") || !HAS("avx512vl") || !HAS("avx512bw")) return found;
  add({"avx512", &isa::avx512, {isa::avx512_integers}});
  if (!HAS("avx512vnni")) return found;
  InstructionSet vnni{"avx512_vnni", &isa::avx512, {isa::vnni_integers}};
  const auto with = [&](const char* name, Formats more) {
    InstructionSet set = vnni;
    set.name = name, set.formats.push_back(more);
    return set;
  };
#ifdef HEADRACE_NEWER_SETS
  if (HAS("avx512bf16")) vnni.formats.push_back(isa::avx512_bf16);
#endif
  add(vnni);
  // AMD's have adders to spare. Intel's add on the ports that multiply.
  found.insert(found.begin() + !__builtin_cpu_is("amd"), with("avx512_winograd", isa::winograd));
#ifdef HEADRACE_NEWER_SETS
  if (HAS("avx512bf16") && may_use_amx()) add(with("amx", isa::amx));
#endif
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) add({"neon_dot", &isa::portable, {isa::neon_dot_integers}});
#endif
  return found;
}

InstructionSet named(const std::string& name) {
  for (InstructionSet& set : runnable()) {
    set.formats.push_back(set.kernels->floats);
    if (name == set.name) return set;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

int checked_threads(int threads) {
  require(threads >= 1 && threads <= 4096, "there must be from 1 to 4096 threads");
  return threads;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : runnable()) names.push_back(set.name);
  return names;
}

Processor::Processor(const std::string& instruction_set, int threads)
    : kernels(*named(instruction_set).kernels), pool(checked_threads(threads)) {
  for (const Formats& some : named(instruction_set).formats) {
    for (size_t i = 0; i < some.count; ++i) formats[some.rows[i].name] = &some.rows[i];
    for (size_t i = 0; i < some.cache_count; ++i) cache_formats_[some.caches[i].name] = &some.caches[i];
  }
}

const Format& Processor::format(const std::string& name) const {
  require(formats.count(name), "this instruction set lacks that weight format");
  return *formats.at(name);
}

const CacheFormat& Processor::cache_format(const std::string& name) const {
  require(cache_formats_.count(name), "there is no such type of KV cache");
  return *cache_formats_.at(name);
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

void Processor::reserve_shared(size_t floats) {
  if (floats <= shared_floats_) return;
  shared_ = std::make_unique<Pages>(2 * floats * sizeof(float));
  shared_floats_ = 2 * floats;
}

}  // namespace headrace
