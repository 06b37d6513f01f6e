cmake_minimum_required(VERSION 3.18)
project(sash LANGUAGES CXX)

option(SASH_MODELS "For tests: the AVX-512, AMX and NEON paths over models of their instructions" OFF)
option(SASH_SANITIZE "For tests: AddressSanitizer and UBSan" OFF)
set(SASH_PATHS ".*" CACHE STRING "For quick builds: only the paths that match this, and portable")

set(oldest_GNU 12)
set(oldest_Clang 19)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
  message(FATAL_ERROR "Sash needs GCC 12 or Clang 19, or later. Name one, as with CXX=g++-12.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.14 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp csrc/bindings/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
target_include_directories(_native PRIVATE csrc ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(_native PRIVATE Threads::Threads)
# Left to itself the compiler fuses a multiply and an add in one copy of a loop and not in
# another, and results would then depend on how the work was cut.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)
# GCC 12.2 may take an address that its loop optimiser has made for a null pointer. It then finds
# that the function has no effect, and drops the calls to it.
target_compile_options(_native PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-delete-null-pointer-checks>)

# In order of preference. amx has met no real processor, so it follows avx512_bf16, which all AMX
# processors have.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(paths neon portable)
  # Here GCC also schedules before it allocates registers, which spills the tiles' sums.
  target_compile_options(_native PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
else()
  set(paths avx512_bf16 amx avx512_vnni avx512 avx_vnni avx2 portable)
  set(models avx_vnni_model)
endif()
if(SASH_MODELS)
  list(APPEND paths ${models} avx512_model avx512_bf16_model amx_model neon_model)
endif()
list(FILTER paths INCLUDE REGEX "^(${SASH_PATHS}|portable)$")

# The files that compile a path's float operations and its integer product, if not both its own.
set(avx512_bf16_halves avx512_bf16 avx512_vnni)
set(amx_halves amx avx512_vnni)
set(avx512_vnni_halves avx512 avx512_vnni)
set(avx_vnni_halves avx2 avx_vnni)
set(avx_vnni_model_halves avx2 avx_vnni_model)
set(amx_model_halves amx_model avx512_bf16_model)

foreach(path ${paths})
  if(NOT DEFINED ${path}_halves)
    set(${path}_halves ${path} ${path})
  endif()
  foreach(half ${${path}_halves})
    set(source csrc/paths/${half}.cpp)
    if(half MATCHES "_model")
      set(source tests/kernels/native/${half}.cpp)
      # Their vectors may be wider than the registers, and never leave the file. -Og unrolls no loops.
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "-Og;-Wno-psabi")
    endif()
    target_sources(_native PRIVATE ${source})
  endforeach()
  string(REPLACE avx_vnni_model avx2 runs_here has_${path})
  string(REGEX REPLACE "has_(portable|.*_model)" "always" runs_here ${runs_here})
  list(JOIN ${path}_halves ", " halves)
  string(APPEND built_paths "SASH_PATH(${path}, ${runs_here}, ${halves})\n")
endforeach()
file(CONFIGURE OUTPUT built_paths.inc CONTENT "${built_paths}")

if(SASH_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -Og -g1 -DSASH_SANITIZE)
  target_link_options(_native PRIVATE ${sanitizers})
endif()

install(TARGETS _native LIBRARY DESTINATION sash/kernels/cpu)
