cmake_minimum_required(VERSION 3.18...3.30)
project(headrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Without contraction the compiler cannot round one tile size differently from another.
set(flags -ffp-contract=off -fno-math-errno -Wall -Wextra)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  backend/csrc/adapters.cpp
  backend/csrc/bindings.cpp
  backend/csrc/formats/floats.cpp
  backend/csrc/formats/grouped.cpp
  backend/csrc/formats/int12.cpp
  backend/csrc/formats/integers.cpp
  backend/csrc/grouped_matrix.cpp
  backend/csrc/matrix.cpp
  backend/csrc/processor.cpp
  backend/csrc/program.cpp
  backend/csrc/program_attention.cpp
  backend/csrc/program_experts.cpp
  backend/csrc/program_heads.cpp
  backend/csrc/program_linear.cpp
  backend/csrc/program_recurrent.cpp
  backend/csrc/thread_pool.cpp)
target_compile_options(_native PRIVATE ${flags})
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_kernels name source)
  add_library(kernels_${name} OBJECT backend/csrc/isa/${source})
  target_compile_definitions(kernels_${name} PRIVATE HEADRACE_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE ${flags} ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_kernels(portable table.cpp)
add_kernels(portable_integers integer_table.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 table.cpp ${avx2})
  add_kernels(avx2_integers integer_table.cpp ${avx2})
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512vl -mavx512bw)
  add_kernels(avx512 table.cpp ${avx512})
  add_kernels(avx512_integers integer_table.cpp ${avx512})
  add_kernels(vnni_integers integer_table.cpp ${avx512} -mavx512vnni)
  add_kernels(winograd winograd_table.cpp ${avx512} -mavx512vnni)
  # GCC before 11 lacks these, and then the processor's next best set is used.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag("-mavxvnni -mavx512bf16 -mamx-tile" has_newer_sets)
  if(has_newer_sets)
    add_kernels(avx_vnni_integers integer_table.cpp ${avx2} -mavxvnni)
    add_kernels(avx512_bf16 bfloat16_table.cpp ${avx512} -mavx512bf16)
    add_kernels(amx amx_table.cpp ${avx512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-int8 -mamx-bf16)
    target_compile_definitions(_native PRIVATE HEADRACE_NEWER_SETS)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_kernels(neon_dot_integers integer_table.cpp -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION headrace/ops/cpu)
