// Preloaded into Triton, it tells whoever connects to HEAP_PROBE how many bytes are allocated.
// Triton's resident size cannot show a leak: it keeps the heap of its busiest moment.
#include <malloc.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <thread>

__attribute__((constructor)) static void start() {
  if (!std::strstr(program_invocation_short_name, "tritonserver")) return;
  sockaddr_un address{AF_UNIX, {}};
  std::strncpy(address.sun_path, std::getenv("HEAP_PROBE"), sizeof address.sun_path - 1);
  const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address) || listen(listener, 1))
    return;
  std::thread([listener] {
    for (;;) {
      const int asker = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
      const struct mallinfo2 heap = mallinfo2();
      const size_t bytes = heap.uordblks + heap.hblkhd;
      send(asker, &bytes, sizeof bytes, MSG_NOSIGNAL);
      close(asker);
    }
  }).detach();
}
