cmake_minimum_required(VERSION 3.18...3.31)
project(mpiinfer LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# A top-level module: in a checkout the source folder hides the installed package, but not this.
nanobind_add_module(_mpiinfer_cpu NOMINSIZE kernels/cpu/bindings.cpp kernels/cpu/runner.cpp
                    kernels/text/bindings.cpp kernels/text/csv_lines.cpp)
target_compile_options(_mpiinfer_cpu PRIVATE -fno-fast-math)
target_link_libraries(_mpiinfer_cpu PRIVATE Threads::Threads)

function(add_variant name)
  add_library(tile_${name} OBJECT kernels/cpu/tile.cpp)
  target_compile_definitions(tile_${name} PRIVATE VARIANT=${name} VARIANT_${name})
  # Whatever CXXFLAGS holds, the NaN checks and the order of each sum must survive.
  target_compile_options(tile_${name} PRIVATE -O3 -fno-fast-math -ffp-contract=off ${ARGN})
  target_link_libraries(_mpiinfer_cpu PRIVATE tile_${name})
endfunction()

add_variant(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_variant(avx2 -mavx2 -mfma)
  add_variant(avx512 -mavx512f -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_variant(neon)
endif()

install(TARGETS _mpiinfer_cpu LIBRARY DESTINATION .)
install(DIRECTORY kernels/cuda DESTINATION mpiinfer/kernels)
install(FILES kernels/checksum.h kernels/steps.h DESTINATION mpiinfer/kernels)
install(DIRECTORY weights/tensors DESTINATION mpiinfer/weights)
install(FILES weights/weights_and_biases.txt DESTINATION mpiinfer/weights)
