#include "runtime.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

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

constexpr std::align_val_t kCacheLine{64};

struct Release {
  void operator()(void* data) const { ::operator delete(data, kCacheLine); }
};

struct Block {
  std::unique_ptr<void, Release> data;
  std::size_t bytes = 0;
};

thread_local std::vector<Block> blocks;
thread_local std::size_t blocks_in_use = 0;

}  // namespace

void run_tasks(int threads, Index tasks, void (*run)(const void*, Index, int),
               const void* closure) {
  struct alignas(64) Share {
    Index next, end;
  };
  const int count = static_cast<int>(std::min<Index>(threads, tasks));
  const Scratch<Share> shares(count);
  for (int s = 0; s < count; ++s) *shares.at(s) = {tasks * s / count, tasks * (s + 1) / count};
  const auto work = [&](int worker) {
    const FloatMode mode;
    for (int s = 0; s < count; ++s) {
      Share& share = *shares.at((worker + s) % count);
      const std::atomic_ref next(share.next);
      // Load before fetch_add, so that threads do not contend for a finished share's cache line.
      while (next.load(std::memory_order_relaxed) < share.end) {
        const Index index = next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) run(closure, index, worker);
      }
    }
  };
  if (count <= 1) return work(0);
  // Always use every thread: libgomp destroys the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
}

void* push_scratch(std::size_t bytes) {
  if (blocks_in_use == blocks.size()) blocks.emplace_back();
  Block& block = blocks[blocks_in_use];
  if (!block.data || block.bytes < bytes) {
    block = {};
    block.data.reset(::operator new(bytes, kCacheLine));
    block.bytes = bytes;
  }
  ++blocks_in_use;
  return block.data.get();
}

void pop_scratch() {
  --blocks_in_use;
#ifdef __SANITIZE_ADDRESS__
  blocks[blocks_in_use] = {};  // a kept, larger block would hide an overrun
#endif
}

}  // namespace sash
