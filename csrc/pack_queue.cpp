#include "pack_queue.h"

#include <system_error>

#include "system.h"

namespace sash {

PackQueue::PackQueue(const Path& path, int threads) : path_(path) {
  const auto help = [this] {
    std::unique_lock lock(mutex_);
    while (true) {
      added_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
      if (stopping_) return;
      pack_front(lock);
    }
  };
  try {
    for (int i = 1; i < threads; ++i) helpers_.emplace_back(help);
  } catch (const std::system_error&) {
    // The system allows no more threads. The caller packs what is left.
  }
}

PackQueue::~PackQueue() { stop(); }

void PackQueue::add(const Matrix& matrix, Slab slab) {
  const std::lock_guard lock(mutex_);
  waiting_.emplace_back(&matrix, slab);
  added_.notify_one();
}

Index PackQueue::pack_next() {
  std::unique_lock lock(mutex_);
  const Index waiting = std::ssize(waiting_);
  if (waiting) pack_front(lock);
  return waiting;
}

void PackQueue::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  added_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
  helpers_.clear();
}

void PackQueue::pack_front(std::unique_lock<std::mutex>& lock) {
  const auto [matrix, slab] = waiting_.front();
  waiting_.pop_front();
  lock.unlock();
  path_.operations(matrix->dtype).pack(Threads(1), *matrix, slab);
  drop_file_pages(slab.data, slab.rows * slab.row_bytes);
  lock.lock();
}

}  // namespace sash
