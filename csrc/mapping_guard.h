// Reading a file's mapping past the end of the file raises SIGBUS, as when another program cuts the
// file short. In a guarded mapping such a read gives zeros instead, and is recorded.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace sash {

// Guards are reused and never freed, so that the signal's handler can walk them without a lock.
struct MappingGuard {
  std::atomic<std::uintptr_t> start = 0, stop = 0;  // `stop` is 0 while it guards nothing
  std::atomic<bool> faulted = false;
  MappingGuard* next = nullptr;

  // For one thread at a time.
  static MappingGuard* acquire(const void* data, std::size_t bytes);
  void release() { stop = 0; }
};

}  // namespace sash
