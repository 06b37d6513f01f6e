// Scratch memory.
#pragma once

#include "records.h"

namespace sash {

void* push_scratch(std::size_t bytes);
void pop_scratch();
// Frees what the calling thread has kept.
void release_scratch();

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
