cmake_minimum_required(VERSION 3.18...3.31)
project(tensorsan LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(native src/tensorsan/_census/native)
nanobind_add_module(_native STABLE_ABI NOMINSIZE
  ${native}/module.cpp ${native}/cpu.cpp ${native}/crc.cpp ${native}/plan.cpp ${native}/queue.cpp
  ${native}/sketch_cpu.cpp ${native}/sketch_module.cpp ${native}/sketch_ring.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

# The CPU kernels, compiled once for each instruction set. The module picks among them when it is loaded.
function(add_cpu_kernel name)
  add_library(${name} OBJECT ${native}/cpu_kernel.cpp ${native}/sketch_cpu_kernel.cpp)
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

function(add_crc_fold bits)
  add_library(fold_${bits} OBJECT ${native}/crc_fold.cpp)
  target_compile_definitions(fold_${bits} PRIVATE FOLD=fold_${bits} FOLD_BITS=${bits})
  target_compile_options(fold_${bits} PRIVATE -Wall -Wextra -mpclmul ${ARGN})
  target_link_libraries(_native PRIVATE fold_${bits})
endfunction()

add_cpu_kernel(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_cpu_kernel(avx2 -mavx2)
  add_cpu_kernel(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_crc_fold(128)
  add_crc_fold(256 -mavx2 -mvpclmulqdq)
  target_compile_definitions(_native PRIVATE TENSORSAN_X86)
endif()

install(TARGETS _native LIBRARY DESTINATION tensorsan/_census)

# Preloaded into the programs that `compare` records. It has a module's name so that Python can find it.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_library(_file_watch MODULE src/tensorsan/_launch/native/file_watch.cpp)
  set_target_properties(_file_watch PROPERTIES PREFIX "")
  target_compile_options(_file_watch PRIVATE -Wall -Wextra -U_FORTIFY_SOURCE -fno-exceptions)
  # Loading the C++ library first could put an older one in the place of the program's own.
  target_link_options(_file_watch PRIVATE -static-libstdc++ -static-libgcc -Wl,--as-needed)
  target_link_libraries(_file_watch PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS _file_watch LIBRARY DESTINATION tensorsan/_launch)
endif()
