// Every call to the operating system that standard C++ does not cover.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <memory>

namespace sash {

std::chrono::nanoseconds thread_cpu_time();

// How many forks lie between this process and the one that loaded the module.
int fork_count();

// Takes a range of a read-only file mapping out of this process's resident memory. It stays
// readable, and in the system's page cache.
void drop_file_pages(const void* data, std::size_t bytes);

struct Free {
  void operator()(void* data) const { std::free(data); }
};
using Allocation = std::unique_ptr<void, Free>;

// A large block asks for huge pages, whose faults cost far less.
Allocation allocate(std::size_t bytes);

// A process may use the AMX tiles only once it has asked, and the system may refuse.
bool request_amx();

// With the dot-product instructions.
bool has_neon();

}  // namespace sash
