// Packs weights in the background, straight from their mapped file.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "paths.h"

namespace sash {

// Its threads never need Python's lock, which the tokenizer holds for as long as it loads.
class PackQueue {
 public:
  // The caller is one of the `threads`, whenever it calls `pack_next`.
  PackQueue(const Path& path, int threads);
  ~PackQueue();

  // The slab must lie in a read-only file mapping. That and the matrix must outlive the queue.
  void add(const Matrix& matrix, Slab slab);
  // Packs one slab, if any is waiting, and returns how many were.
  Index pack_next();
  // Returns once the slabs that have been started are packed. No helper starts another.
  void stop();

 private:
  void pack_front(std::unique_lock<std::mutex>& lock);

  const Path& path_;
  std::mutex mutex_;
  std::condition_variable added_;
  std::deque<std::pair<const Matrix*, Slab>> waiting_;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace sash
