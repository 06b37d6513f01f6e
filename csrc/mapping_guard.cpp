#include "mapping_guard.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

namespace sash {
namespace {

std::atomic<MappingGuard*> guards = nullptr;
struct sigaction previous;
const std::uintptr_t kPageBytes = sysconf(_SC_PAGESIZE);

void on_bus_error(int signal, siginfo_t* info, void*) {
  const auto address = reinterpret_cast<std::uintptr_t>(info->si_addr);
  const std::uintptr_t page = address - address % kPageBytes;
  for (MappingGuard* guard = guards; guard && info->si_code > 0; guard = guard->next) {
    const std::uintptr_t stop = guard->stop;
    if (address < guard->start || address >= stop) continue;
    guard->faulted = true;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (mmap(reinterpret_cast<void*>(page), stop - page, PROT_READ, flags, -1, 0) != MAP_FAILED) {
      return;
    }
  }
  // It is not ours. A fault comes again by itself, and a signal that was sent must be repeated.
  sigaction(signal, &previous, nullptr);
  if (info->si_code <= 0) raise(signal);
}

// Another library may have taken the signal since the last time.
void install_handler() {
  struct sigaction ours{}, current{};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &ours, &current);
  static bool first = true;
  // Only the first is passed on to: a later one may pass the signal back here.
  if (first) previous = current;
  first = false;
}

}  // namespace

MappingGuard* MappingGuard::acquire(const void* data, std::size_t bytes) {
  install_handler();
  MappingGuard* guard = guards;
  while (guard && guard->stop) guard = guard->next;
  if (!guard) {
    guard = new MappingGuard{.next = guards};
    guards = guard;
  }
  guard->faulted = false;
  guard->start = reinterpret_cast<std::uintptr_t>(data);
  guard->stop = guard->start + bytes;
  return guard;
}

}  // namespace sash
