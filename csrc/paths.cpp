#include "paths.h"

#include "system.h"

namespace sash {

#define SASH_DECLARE_PATH(name)        \
  namespace name {                     \
  const Operations& operations(DType); \
  }
SASH_DECLARE_PATH(portable)
SASH_DECLARE_PATH(avx2)
SASH_DECLARE_PATH(avx512)
SASH_DECLARE_PATH(avx512_bf16)
SASH_DECLARE_PATH(amx)
SASH_DECLARE_PATH(avx512_model)
SASH_DECLARE_PATH(avx512_bf16_model)
SASH_DECLARE_PATH(amx_model)

namespace {

#ifdef __x86_64__
// These built-ins also ask whether the operating system saves the registers.
bool has_avx2() { return __builtin_cpu_supports("x86-64-v3"); }
bool has_avx512() { return __builtin_cpu_supports("x86-64-v4"); }
bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vnni");
}
bool has_amx() { return has_avx512_bf16() && __builtin_cpu_supports("amx-bf16") && request_amx(); }
#endif

bool always() { return true; }

}  // namespace

const std::vector<Path>& paths() {
  static const std::vector<Path> all = {
#ifdef __x86_64__
      {"avx512_bf16", has_avx512_bf16, avx512_bf16::operations},
      // Untested on real hardware, so listed after avx512_bf16, which every AMX processor has.
      {"amx", has_amx, amx::operations},
      {"avx512", has_avx512, avx512::operations},
      {"avx2", has_avx2, avx2::operations},
#endif
      {"portable", always, portable::operations},
#ifdef SASH_MODELS
      {"avx512_model", always, avx512_model::operations},
      {"avx512_bf16_model", always, avx512_bf16_model::operations},
      {"amx_model", always, amx_model::operations},
#endif
  };
  return all;
}

}  // namespace sash
