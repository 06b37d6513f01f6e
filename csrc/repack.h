// Moves quantized blocks from a file's order into a panel's, without changing a value.
#pragma once

#include "records.h"

namespace sash {

// One row's block, with every field whole and unsigned.
struct RowBlock {
  std::uint16_t scale, minimum;  // as bits
  std::uint8_t factors[32];      // the scale's for each span, and then the minimum's
  std::uint8_t codes[kMaxGroups * kGroup];
};

// Writes the block that starts at the row's `group`.
void put_block(const Matrix& matrix, Index output, Index group, const RowBlock& block);

// The slab's rows are as a GGUF file has them.
void repack_rows(const Matrix& matrix, Slab slab);

// Copies a row to the end of `to`, a matrix of the same format and depth that has room for it.
void append_row(const Matrix& from, Index output, Matrix& to);

}  // namespace sash
