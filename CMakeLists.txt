cmake_minimum_required(VERSION 3.18)
project(sash LANGUAGES CXX)

option(SASH_MODELS "For tests: the AVX-512 and AMX paths over models of their instructions" OFF)
option(SASH_SANITIZE "For tests: AddressSanitizer and UBSan" OFF)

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
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE Threads::Threads)
# Left to itself the compiler fuses a multiply and an add in one copy of a loop and not in
# another, and results would then depend on how the work was cut.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)

if(SASH_MODELS)
  file(GLOB models CONFIGURE_DEPENDS tests/kernels/native/*.cpp)
  target_sources(_native PRIVATE ${models})
  # Their vectors are wider than the registers, and never leave the file. -Og unrolls no loops.
  set_source_files_properties(${models} PROPERTIES COMPILE_OPTIONS "-Og;-Wno-psabi")
  set_source_files_properties(csrc/paths.cpp PROPERTIES COMPILE_DEFINITIONS SASH_MODELS)
endif()

if(SASH_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -Og -g1 -DSASH_SANITIZE)
  target_link_options(_native PRIVATE ${sanitizers})
endif()

install(TARGETS _native LIBRARY DESTINATION sash/kernels/cpu)
