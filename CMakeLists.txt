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
  set(paths avx512_bf16 amx avx512 avx2 portable)
endif()
if(SASH_MODELS)
  list(APPEND paths avx512_model avx512_bf16_model amx_model neon_model)
endif()
list(FILTER paths INCLUDE REGEX "^(${SASH_PATHS}|portable)$")

foreach(path ${paths})
  set(source csrc/paths/${path}.cpp)
  if(path MATCHES "_model")
    set(source tests/kernels/native/${path}.cpp)
    # Their vectors may be wider than the registers, and never leave the file. -Og unrolls no loops.
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "-Og;-Wno-psabi")
  endif()
  target_sources(_native PRIVATE ${source})
  string(REGEX REPLACE "has_(portable|.*_model)" "always" runs_here has_${path})
  string(APPEND built_paths "SASH_PATH(${path}, ${runs_here})\n")
endforeach()
file(CONFIGURE OUTPUT built_paths.inc CONTENT "${built_paths}")

if(SASH_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -Og -g1 -DSASH_SANITIZE)
  target_link_options(_native PRIVATE ${sanitizers})
endif()

install(TARGETS _native LIBRARY DESTINATION sash/kernels/cpu)
