// A scalar model of AMX, by Intel's manual, for processors that lack it. Preloaded, it grants the
// permission that the kernels ask Linux for, and then carries out each tile instruction as it
// faults. So the tests run the very machine code that is shipped. What would fault on AMX aborts.
#include <dlfcn.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <atomic>
#include <cmath>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct Tile {
  int rows, row_bytes;
  uint8_t data[16][64];
};
__attribute__((tls_model("initial-exec"))) thread_local Tile tiles[8];
// Never inlined, so that a sanitizer sees it.
void* (*volatile copy)(void*, const void*, size_t) = std::memcpy;
std::atomic<long> products;
enum Prefix { kNone, k66, kF3, kF2 };

void check(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", fault);
  std::abort();
}

template <class T>
T at(const uint8_t* bytes, int index = 0) {
  T value;
  std::memcpy(&value, bytes + index * sizeof value, sizeof value);
  return value;
}

Tile& configured(int number) {
  check(number < 8 && tiles[number].rows > 0, "a tile has no shape");
  check(tiles[number].row_bytes % 4 == 0, "a tile's rows are not whole words");
  return tiles[number];
}

void configure(const uint8_t* shapes) {
  uint8_t unused[64];
  std::memcpy(unused, shapes, 64);
  check(shapes[0] == 1, "the palette is not 1");
  unused[0] = 0;
  for (int i = 0; i < 8; ++i) {
    tiles[i] = {shapes[48 + i], at<uint16_t>(shapes + 16, i), {}};
    check(tiles[i].rows <= 16 && tiles[i].row_bytes <= 64, "a tile is too large");
    check(!tiles[i].rows == !tiles[i].row_bytes, "a tile has only one of its sizes");
    unused[48 + i] = unused[16 + 2 * i] = unused[17 + 2 * i] = 0;
  }
  for (uint8_t byte : unused) check(byte == 0, "a reserved byte is set");
}

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }

float bfloat16_at(const uint8_t* row, int index) {
  const uint32_t bits = uint32_t{at<uint16_t>(row, index)} << 16;
  return flushed(at<float>(reinterpret_cast<const uint8_t*>(&bits)));
}

void multiply(bool floats, Prefix prefix, Tile& c, const Tile& a, const Tile& b) {
  check(&c != &a && &c != &b && &a != &b, "a product names a tile twice");
  check(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows,
        "a product's shapes do not fit");
  ++products;
  const bool a_signed = prefix == kF2 || prefix == kF3, b_signed = prefix == kF2 || prefix == k66;
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes / 4; ++n) {
      uint32_t whole = at<uint32_t>(c.data[m], n);
      float halves[2] = {};  // the even and the odd products are summed apart
      for (int k = 0; k < b.rows; ++k) {
        for (int i = 0; floats && i < 2; ++i) {
          const float x = bfloat16_at(a.data[m], 2 * k + i), y = bfloat16_at(b.data[k], 2 * n + i);
          halves[i] = flushed(std::fma(x, y, halves[i]));
        }
        for (int i = 0; !floats && i < 4; ++i) {
          const uint8_t x = a.data[m][4 * k + i], y = b.data[k][4 * n + i];
          whole += (a_signed ? int8_t(x) : int(x)) * (b_signed ? int8_t(y) : int(y));
        }
      }
      const float sum = flushed(flushed(at<float>(c.data[m], n)) + flushed(halves[0] + halves[1]));
      std::memcpy(c.data[m] + 4 * n, floats ? static_cast<const void*>(&sum) : &whole, 4);
    }
  }
}

// An operand in memory. For a tile, the scaled index is the distance between rows.
struct Address {
  intptr_t start = 0, index = 0;
};

Address decode(const uint8_t*& code, uint8_t modrm, int x_bit, int b_bit, const greg_t* registers) {
  constexpr int kByNumber[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                               REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  Address address;
  int mode = modrm >> 6, base = modrm & 7;
  const bool has_index = base == 4;
  if (has_index) {
    const int sib = *code++, index = (sib >> 3 & 7) | x_bit << 3;
    if (index != 4) address.index = registers[kByNumber[index]] << (sib >> 6);
    base = sib & 7;
  }
  if (mode == 0 && base == 5) {
    address.start = has_index ? 0 : intptr_t(code + 4), mode = 2;
  } else {
    address.start = registers[kByNumber[base | b_bit << 3]];
  }
  if (mode == 1) address.start += int8_t(*code++);
  if (mode == 2) address.start += at<int32_t>(code), code += 4;
  return address;
}

void carry_out(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  check(code[0] == 0xc4 && (code[1] & 0x9f) == 0x82 && !(code[2] & 0x84), "it is no tile instruction");
  const int x_bit = !(code[1] & 0x40), b_bit = !(code[1] & 0x20), third = ~code[2] >> 3 & 15;
  const Prefix prefix = Prefix(code[2] & 3);
  const uint8_t opcode = code[3], modrm = code[4];
  const int first = modrm >> 3 & 7;
  const bool in_memory = modrm < 0xc0;
  code += 5;
  const Address address = in_memory ? decode(code, modrm, x_bit, b_bit, registers) : Address{};
  auto* memory = reinterpret_cast<uint8_t*>(address.start);
  if (opcode == 0x49 && prefix == kNone && in_memory) {
    configure(memory + address.index);
  } else if (opcode == 0x49 && prefix == kNone) {
    std::memset(tiles, 0, sizeof tiles);
  } else if (opcode == 0x49 && prefix == kF2) {
    std::memset(configured(first).data, 0, sizeof(Tile::data));
  } else if (opcode == 0x4b && in_memory) {
    Tile& tile = configured(first);
    for (int row = 0; row < tile.rows; ++row, memory += address.index) {
      if (prefix == kF3) copy(memory, tile.data[row], tile.row_bytes);
      if (prefix != kF3) copy(tile.data[row], memory, tile.row_bytes);
    }
  } else {
    check(!in_memory && (opcode == 0x5e || (opcode == 0x5c && prefix == kF3)), "it is not modelled");
    multiply(opcode == 0x5c, prefix, configured(first), configured(modrm & 7), configured(third));
  }
  registers[REG_RIP] = greg_t(code);
}

__attribute__((destructor)) void report() {
  if (products) std::fprintf(stderr, "%ld tile products\n", products.load());
}

}  // namespace

extern "C" long syscall(long number, ...) {
  long given[6];
  va_list arguments;
  va_start(arguments, number);
  for (long& each : given) each = va_arg(arguments, long);
  va_end(arguments);
  if (number == SYS_arch_prctl && given[0] == 0x1023 && given[1] == 18) {
    struct sigaction action = {};
    action.sa_sigaction = carry_out, action.sa_flags = SA_SIGINFO;
    return sigaction(SIGILL, &action, nullptr);
  }
  const static auto real = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
  return real(number, given[0], given[1], given[2], given[3], given[4], given[5]);
}
