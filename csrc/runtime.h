// Threads and scratch memory.
#pragma once

#include "records.h"

namespace sash {

void run_tasks(int threads, Index tasks, void (*run)(const void*, Index, int), const void* closure);

// Calls task(index, worker) for each index. A worker goes through a share of consecutive indices,
// so that it reads memory in order, and then helps with the others' shares.
// All arithmetic runs under this call, even a single task, because it also fixes the floating-point
// mode. Tasks must not throw.
template <class Task>
void parallel_for(int threads, Index tasks, const Task& task) {
  const auto run = [](const void* closure, Index index, int worker) {
    (*static_cast<const Task*>(closure))(index, worker);
  };
  run_tasks(threads, tasks, run, &task);
}

void* push_scratch(std::size_t bytes);
void pop_scratch();

// Uninitialised, cache-line aligned memory. The calling thread keeps it for its next operation,
// which saves the page faults of a fresh allocation. Make it outside parallel_for.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : data_(static_cast<T*>(push_scratch(count * sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { pop_scratch(); }
  T* at(Index offset) const { return data_ + offset; }

 private:
  T* data_;
};

}  // namespace sash
