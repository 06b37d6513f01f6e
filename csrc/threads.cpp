#include "threads.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "pool.h"
#include "scratch.h"
#include "system.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace sash {
namespace {

// Flushes subnormal results to zero. They are slow on some processors, and whatever mode the
// caller has set must not make one thread's results differ from another's.
class FloatMode {
#ifdef __x86_64__
  static constexpr std::uint64_t kMode = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON;
  static std::uint64_t get() { return _mm_getcsr(); }
  static void set(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr std::uint64_t kMode = 1 << 24;
  static std::uint64_t get() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif
  std::uint64_t saved_ = get();

 public:
  FloatMode() { set(kMode); }
  ~FloatMode() { set(saved_); }
};

struct alignas(64) Share {
  std::atomic<Index> next;
  Index end;
};

void run_on_openmp(OpenMpParallel openmp, int threads, Job job) {
  struct Team {
    Job job;
    std::atomic<int> arrived;
  } team{job, 0};
  const auto body = [](void* data) {
    Team& team = *static_cast<Team*>(data);
    team.job(team.arrived++);
  };
  // Always every thread: libgomp destroys the threads that a smaller team leaves out.
  openmp(body, &team, threads, 0);
}

}  // namespace

Threads::Threads(int count, OpenMpParallel openmp) : count(count), openmp_(openmp) {
  if (count < 1) throw std::invalid_argument("there must be at least one thread");
}

Threads::~Threads() { stop(); }

void Threads::stop() const {
  const std::unique_lock in_use(in_use_, std::try_to_lock);
  if (pool_ && pool_->lost_in_fork()) pool_.release();
  if (in_use) pool_.reset();
}

void Threads::run(Index tasks, void (*task)(const void*, Index, int), const void* closure) const {
  if (task_times) {
    const FloatMode mode;
    std::vector<double>& times = task_times->emplace_back(tasks);
    auto last = std::chrono::steady_clock::now();
    for (Index index = 0; index < tasks; ++index) {
      task(closure, index, 0);
      const auto now = std::chrono::steady_clock::now();
      times[index] = std::chrono::duration<double>(now - std::exchange(last, now)).count();
    }
    return;
  }
  const int sharers = static_cast<int>(std::min<Index>(count, tasks));
  const Scratch<Share> shares(sharers);
  for (int s = 0; s < sharers; ++s) {
    new (shares.at(s)) Share{tasks * s / sharers, tasks * (s + 1) / sharers};
  }
  const auto work = [&](int worker) {
    const FloatMode mode;
    for (int s = 0; s < sharers; ++s) {
      Share& share = *shares.at((worker + s) % sharers);
      // Load before fetch_add, so that threads do not contend for a finished share's cache line.
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const Index index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) task(closure, index, worker);
      }
    }
  };
  if (sharers <= 1) return work(0);
  // After a fork, an OpenMP runtime waits for ever for threads that the child does not have.
  if (openmp_ && fork_count() == 0) return run_on_openmp(openmp_, count, Job(work));
  const std::unique_lock in_use(in_use_, std::try_to_lock);
  if (!in_use) return work(0);  // another caller has the pool
  if (pool_ && pool_->lost_in_fork()) pool_.release();
  if (!pool_) pool_ = std::make_unique<Pool>(count - 1);
  pool_->run(Job(work));
}

}  // namespace sash
