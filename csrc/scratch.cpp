#include "scratch.h"

#include <memory>
#include <new>

namespace sash {
namespace {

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

void release_scratch() { blocks.resize(blocks_in_use); }

void pop_scratch() {
  --blocks_in_use;
#ifdef SASH_SANITIZE
  blocks[blocks_in_use] = {};  // a kept, larger block would hide an overrun
#endif
}

}  // namespace sash
