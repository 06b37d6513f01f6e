#include "pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>

#include "system.h"

namespace sash {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;

// Longer than the Python between two decode steps, since waking a thread takes tens of
// microseconds.
constexpr Duration kSpin = 1ms;

// False if the condition has not come true within kSpin.
bool spin_until(const auto& condition) {
  if (condition()) return true;
  for (const auto deadline = Clock::now() + kSpin; Clock::now() < deadline;) {
    for (int i = 0; i < 32; ++i) {
      if (condition()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#else
      asm volatile("yield");
#endif
    }
  }
  return false;
}

// Finds out whether a thread has a core to itself, by comparing its CPU time with the clock.
class Contention {
 public:
  // Call it after a sleep, which is not lost time.
  void restart() {
    clock_ = Clock::now();
    cpu_ = thread_cpu_time();
  }

  // How long the thread should sit out; usually zero.
  Duration rest() {
    const auto last_clock = clock_;
    const Duration last_cpu = cpu_;
    if (Clock::now() - last_clock < kCheckEvery) return {};
    restart();
    const Duration awake = clock_ - last_clock, lost = awake - (cpu_ - last_cpu);
    // Losing up to a quarter of the time is forgiven.
    debt_ = std::max(Duration{}, debt_ + lost - awake / 4);
    if (debt_ < kMostDebt) {
      if ((calm_ += awake) > kCalm) rest_ = {};
      return {};
    }
    debt_ = calm_ = {};
    return rest_ = std::clamp(4 * rest_, kLeastRest, kMostRest);
  }

 private:
  static constexpr Duration kCheckEvery = 1ms;  // the CPU clock is a system call
  static constexpr Duration kMostDebt = 4ms;    // more than one of the scheduler's time slices
  // Each return to a busy core stalls the caller for about 10 ms, so returns become rarer.
  static constexpr Duration kLeastRest = 10ms, kMostRest = 640ms, kCalm = 100ms;

  Clock::time_point clock_ = Clock::now();
  Duration cpu_ = thread_cpu_time(), debt_{}, calm_{}, rest_{};
};

}  // namespace

void Pool::Sleepers::sleep_until(const auto& condition) {
  std::unique_lock lock(mutex);
  ++count;
  changed.wait(lock, condition);
  --count;
}

void Pool::Sleepers::sleep_for(Duration time, const auto& condition) {
  std::unique_lock lock(mutex);
  ++count;
  changed.wait_for(lock, time, condition);
  --count;
}

void Pool::Sleepers::wake() {
  if (count == 0) return;
  // A sleeper holds the mutex from its test of the condition until it waits.
  mutex.lock();
  mutex.unlock();
  changed.notify_all();
}

Pool::Pool(int helpers) : helpers_(helpers), fork_count_(fork_count()) {
  try {
    for (int i = 0; i < helpers; ++i) helpers_[i].thread = std::thread(&Pool::help, this, i + 1);
  } catch (const std::system_error&) {
    // The system allows no more threads. No job needs them.
  }
}

Pool::~Pool() {
  stopping_ = true;
  idle_helpers_.wake();
  sitting_out_.wake();
  for (Helper& helper : helpers_) {
    if (helper.thread.joinable()) helper.thread.join();
  }
}

bool Pool::lost_in_fork() const { return fork_count_ != fork_count(); }

// The caller closes the job and then reads `in_job`; a helper sets `in_job` and then reads whether
// the job is open. All are sequentially consistent, so at least one of them sees the other.
void Pool::run(Job job) {
  job_ = job;
  ++epoch_;
  idle_helpers_.wake();
  job(0);
  ++epoch_;
  for (const Helper& helper : helpers_) {
    const auto has_left = [&] { return !helper.in_job; };
    if (!spin_until(has_left)) waiting_caller_.sleep_until(has_left);
  }
}

void Pool::help(int worker) {
  std::atomic<bool>& in_job = helpers_[worker - 1].in_job;
  Contention contention;
  std::uint64_t seen = 0;
  // Also by a job that has closed since: a helper that sleeps through short jobs must start to
  // spin.
  const auto is_called = [&] { return (epoch_ + 1) / 2 > (seen + 1) / 2 || stopping_; };
  while (!stopping_) {
    in_job = true;
    if ((seen = epoch_) % 2) job_(worker);
    in_job = false;
    waiting_caller_.wake();
    if (const Duration rest = contention.rest(); rest > Duration{}) {
      sitting_out_.sleep_for(rest, [&] { return stopping_.load(); });
      contention.restart();
    } else if (!spin_until(is_called)) {
      idle_helpers_.sleep_until(is_called);
      contention.restart();
    }
  }
}

}  // namespace sash
