// A thread pool that gives way when the machine is busy.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace sash {

// A reference to a function of the worker's number. It returns once no work is left to start.
class Job {
 public:
  Job() = default;
  template <class Work>
  explicit Job(const Work& work)
      : closure_(&work),
        call_([](const void* work, int worker) { (*static_cast<const Work*>(work))(worker); }) {}
  void operator()(int worker) const { call_(closure_, worker); }

 private:
  const void* closure_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
};

// A decode step is hundreds of jobs of microseconds each, and a thread that loses its core to
// another process is gone for milliseconds. So there is no barrier: the caller waits only for the
// helpers that have entered the job. And a helper that keeps losing its core sits out for a while.
class Pool {
 public:
  explicit Pool(int helpers);
  ~Pool();

  // Runs job(0) here, and job(i) on each helper i that comes in time. One caller at a time.
  void run(Job job);

  // Then it has no threads, its locks may be held, and it can be neither used nor destroyed.
  bool lost_in_fork() const;

 private:
  struct alignas(64) Helper {
    std::atomic<bool> in_job = false;
    std::thread thread;
  };

  // Where threads wait for a condition on atomics, which the waker makes true before `wake`.
  struct alignas(64) Sleepers {
    std::atomic<int> count = 0;
    std::mutex mutex;
    std::condition_variable changed;
    void sleep_until(const auto& condition);
    void sleep_for(std::chrono::nanoseconds time, const auto& condition);
    void wake();
  };

  void help(int worker);

  alignas(64) std::atomic<std::uint64_t> epoch_ = 0;  // odd while a job is open
  Job job_;
  std::atomic<bool> stopping_ = false;
  Sleepers idle_helpers_, waiting_caller_, sitting_out_;
  std::vector<Helper> helpers_;
  const int fork_count_;
};

}  // namespace sash
