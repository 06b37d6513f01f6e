#include "paths.h"

#include "system.h"

namespace sash {

// CMake lists this build's paths in built_paths.inc.
#define SASH_PATH(name, runs_here, floats, integers) \
  namespace floats {                                 \
  const Operations& operations(DType);               \
  }                                                  \
  namespace integers {                               \
  extern const IntegerProduct kIntegerProduct;       \
  }
#include "built_paths.inc"
#undef SASH_PATH

#ifdef __x86_64__
// These built-ins also ask whether the operating system saves the registers.
bool has_avx2() { return __builtin_cpu_supports("x86-64-v3"); }
bool has_avx_vnni() { return has_avx2() && __builtin_cpu_supports("avxvnni"); }
bool has_avx512() { return __builtin_cpu_supports("x86-64-v4"); }
bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
bool has_avx512_bf16() { return has_avx512_vnni() && __builtin_cpu_supports("avx512bf16"); }
bool has_amx() { return has_avx512_bf16() && __builtin_cpu_supports("amx-bf16") && request_amx(); }
#endif

bool always() { return true; }

bool gains_from_far_prefetch() {
#ifdef __x86_64__
  return !__builtin_cpu_is("amdfam19h");
#else
  return true;
#endif
}

const std::vector<Path>& paths() {
  static const std::vector<Path> all = {
#define SASH_PATH(name, runs_here, floats, integers) \
  {#name, runs_here, floats::operations, &integers::kIntegerProduct},
#include "built_paths.inc"
  };
  return all;
}

}  // namespace sash
