// The threads that share an operation.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "records.h"

namespace sash {

// GOMP_parallel, which GNU's, LLVM's and Intel's OpenMP runtimes all export.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

class Pool;

// The caller and `count - 1` helpers. These are a pool of Sash's own, or the team of an OpenMP
// runtime that the program already has: beside its spinning threads, a pool would get no cores.
class Threads {
 public:
  explicit Threads(int count, OpenMpParallel openmp = nullptr);
  ~Threads();

  void run(Index tasks, void (*task)(const void*, Index, int), const void* closure) const;

  // Ends the pool's threads. A later `run` starts them again.
  void stop() const;

  // For simulating more cores than there are. Work is still cut for `count` threads, but the caller
  // does it all, and appends the seconds of each loop's tasks here.
  mutable std::optional<std::vector<std::vector<double>>> task_times;

  const int count;

 private:
  OpenMpParallel openmp_;
  mutable std::mutex in_use_;
  mutable std::unique_ptr<Pool> pool_;  // started on first use
};

// Calls task(index, worker) for each index, with worker < threads.count. A worker goes through a
// share of consecutive indices, so that it reads memory in order, and then helps with the others'
// shares. So any worker but the caller may be late, or never come.
// All arithmetic runs under this call, even a single task, because it also fixes the floating-point
// mode. Tasks must not throw.
template <class Task>
void parallel_for(const Threads& threads, Index tasks, const Task& task) {
  const auto run = [](const void* closure, Index index, int worker) {
    (*static_cast<const Task*>(closure))(index, worker);
  };
  threads.run(tasks, run, &task);
}

}  // namespace sash
