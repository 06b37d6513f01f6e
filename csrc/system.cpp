#include "system.h"

#include <pthread.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <new>

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif

namespace sash {
namespace {

int forks = 0;  // changes only while the process has one thread
[[maybe_unused]] const int kRegistered = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

std::chrono::nanoseconds thread_cpu_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

int fork_count() { return forks; }

void drop_file_pages(const void* data, std::size_t bytes) {
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const std::size_t before = start % sysconf(_SC_PAGESIZE);
  madvise(reinterpret_cast<void*>(start - before), before + bytes, MADV_DONTNEED);
}

Allocation allocate(std::size_t bytes) {
  constexpr std::size_t kCacheLine = 64, kHugePage = 2 << 20;
  const bool is_large = bytes >= 2 * kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, is_large ? kHugePage : kCacheLine, bytes)) throw std::bad_alloc();
  if (is_large) madvise(data, bytes, MADV_HUGEPAGE);
  return Allocation(data);
}

bool request_amx() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_neon() {
#if defined(__linux__) && defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

}  // namespace sash
