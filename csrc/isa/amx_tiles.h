// The AMX instructions. GCC 12's intrinsics do not tell the compiler what memory they read, so it
// may drop the stores that fill it; these do.

SASH_INLINE void configure_tiles(const void* configuration) {
  asm volatile("ldtilecfg (%0)" : : "r"(configuration) : "memory");
}

SASH_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
SASH_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
SASH_INLINE void load_tile(const void* from, Index row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(row_bytes), "i"(kTile)
               : "memory");
}

template <int kTile>
SASH_INLINE void store_tile(void* to, Index row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(row_bytes), "i"(kTile) : "memory");
}

template <int kSum, int kLeft, int kRight>
SASH_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
}
