cmake_minimum_required(VERSION 3.18)
project(sash LANGUAGES CXX)

option(SASH_SANITIZE "A build for tests: AddressSanitizer, UBSan and the model of AMX" OFF)

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "Sash needs GCC 12 or later, whose OpenMP runtime it shares with torch. "
                      "Name one with CXX=g++-12.")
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

if(SASH_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -O1 -g1 -DSASH_SANITIZE)
  target_link_options(_native PRIVATE ${sanitizers})
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    target_sources(_native PRIVATE tests/kernels/native/amx_model.cpp)
    target_compile_options(_native PRIVATE -DSASH_AMX_MODEL -Wno-psabi)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION sash/kernels/cpu)
