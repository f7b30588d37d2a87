# Builds libmpiinfer, and under pip the Python module too. Both link the same compiled kernel.
cmake_minimum_required(VERSION 3.18...3.31)
file(STRINGS mpiinfer/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)+" version "${version}")
project(mpiinfer VERSION ${version} LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(CheckCXXSourceCompiles)
include(CMakePackageConfigHelpers)
find_package(Threads REQUIRED)

# With its own copy of the C++ runtime, the library suits a program from any compiler. Red Hat's
# compiler lacks that copy unless libstdc++-static is installed, and then the system's serves.
set(CMAKE_REQUIRED_FLAGS -fPIC)
set(CMAKE_REQUIRED_LINK_OPTIONS -shared -static-libstdc++ -static-libgcc)
check_cxx_source_compiles("#include <string>\nint main() { throw std::string(); }" HAS_STATIC_RUNTIME)
unset(CMAKE_REQUIRED_FLAGS)
unset(CMAKE_REQUIRED_LINK_OPTIONS)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Whatever CXXFLAGS holds, the NaN checks and the order of each sum must survive. On the link line,
# fast-math would add code that changes the floating-point mode of the whole process.
add_compile_options(-O3 -fno-fast-math -ffp-contract=off)
add_link_options(-O3 -fno-fast-math -fno-unsafe-math-optimizations)
# Only where asked for: a newer compiler's warnings must not stop a user's install.
if("$ENV{MPIINFER_WERROR}")
  # GCC 12 takes its own AVX-512 intrinsics for uninitialised.
  set(warnings -Wall -Wextra -Werror $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

add_library(mpiinfer_kernel STATIC
            kernels/cpu/matrix.cpp kernels/cpu/model_file.cpp kernels/cpu/packing.cpp
            kernels/cpu/probes.cpp kernels/cpu/runner.cpp kernels/cpu/variants.cpp)
target_compile_options(mpiinfer_kernel PRIVATE ${warnings})
target_link_libraries(mpiinfer_kernel PUBLIC Threads::Threads)

function(add_tile target name)
  add_library(${target} OBJECT kernels/cpu/tile.cpp)
  target_compile_definitions(${target} PRIVATE VARIANT=${name} VARIANT_${name})
  target_compile_options(${target} PRIVATE ${warnings} ${ARGN})
  target_sources(mpiinfer_kernel PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

function(add_variant name)
  add_tile(tile_${name} ${name} ${ARGN})
  add_tile(tile_${name}_fp64 ${name} ${ARGN} -DIN_FP64)
endfunction()

add_variant(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_variant(avx2 -mavx2 -mfma -mbmi)
  set(avx512_flags -mavx512f -mfma -mbmi)
  add_variant(avx512 ${avx512_flags})

  # The assembler must know the instructions too, so a test of the flags alone would not do.
  set(CMAKE_REQUIRED_FLAGS "-mamx-tile -mamx-bf16 -mavx512bf16")
  check_cxx_source_compiles("#include <immintrin.h>\nint main() { _tile_dpbf16ps(0, 1, 2); }" HAS_AMX)
  unset(CMAKE_REQUIRED_FLAGS)
  if(HAS_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_tile(tile_avx512bf16 avx512bf16 ${avx512_flags} -mavx512bw -mavx512bf16)
    add_tile(tile_amx amx ${avx512_flags} -mavx512bw -mavx512bf16 -mamx-tile -mamx-bf16)
    target_compile_definitions(mpiinfer_kernel PRIVATE BUILDS_BF16)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_variant(neon)
endif()

add_library(mpiinfer SHARED kernels/library/library.cpp)
# Raise it only when a program that was linked with the last release would no longer run.
set_target_properties(mpiinfer PROPERTIES SOVERSION 1)
# As find_package gives them, for a project that uses add_subdirectory.
add_library(mpiinfer::mpiinfer ALIAS mpiinfer)
set(mpiinfer_FORTRAN_SOURCE ${PROJECT_SOURCE_DIR}/kernels/library/mpiinfer.f90 CACHE INTERNAL "")
target_compile_options(mpiinfer PRIVATE ${warnings})
target_include_directories(mpiinfer INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/library>)
target_link_libraries(mpiinfer PRIVATE mpiinfer_kernel)
# It is never unloaded, because each load would use up one of the process's few thread keys.
target_link_options(mpiinfer PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/kernels/library/exports.map
                    LINKER:-z,nodelete LINKER:--gc-sections)
if(HAS_STATIC_RUNTIME)
  target_link_options(mpiinfer PRIVATE -static-libstdc++ -static-libgcc)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  # A top-level module: in a checkout the source folder hides the installed package, but not this.
  nanobind_add_module(_mpiinfer_cpu NOMINSIZE NB_SUPPRESS_WARNINGS
                      kernels/cpu/bindings.cpp kernels/text/bindings.cpp kernels/text/csv_lines.cpp)
  target_compile_options(_mpiinfer_cpu PRIVATE ${warnings})
  target_link_libraries(_mpiinfer_cpu PRIVATE mpiinfer_kernel)

  install(TARGETS _mpiinfer_cpu LIBRARY DESTINATION .)
  install(DIRECTORY kernels/cuda DESTINATION mpiinfer/kernels)
  install(FILES kernels/checksum.h kernels/steps.h DESTINATION mpiinfer/kernels)
  install(DIRECTORY weights/tensors DESTINATION mpiinfer/weights)
  install(FILES weights/weights_and_biases.txt DESTINATION mpiinfer/weights)
  # mpiinfer/cli/build_flags.py looks for them there.
  set(library_dir mpiinfer/lib)
  set(include_dir mpiinfer/include)
  set(fortran_dir mpiinfer/share/mpiinfer)
else()
  include(GNUInstallDirs)
  set(library_dir ${CMAKE_INSTALL_LIBDIR})
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
  set(fortran_dir ${CMAKE_INSTALL_DATADIR}/mpiinfer)
endif()

set(cmake_dir ${library_dir}/cmake/mpiinfer)
install(TARGETS mpiinfer EXPORT mpiinferTargets LIBRARY DESTINATION ${library_dir}
        INCLUDES DESTINATION ${include_dir})
install(FILES kernels/library/mpiinfer.h DESTINATION ${include_dir})
install(FILES kernels/library/mpiinfer.f90 DESTINATION ${fortran_dir})
install(EXPORT mpiinferTargets NAMESPACE mpiinfer:: DESTINATION ${cmake_dir})
configure_package_config_file(kernels/library/mpiinferConfig.cmake.in mpiinferConfig.cmake
                              INSTALL_DESTINATION ${cmake_dir} PATH_VARS fortran_dir)
write_basic_package_version_file(mpiinferConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/mpiinferConfig.cmake
              ${PROJECT_BINARY_DIR}/mpiinferConfigVersion.cmake DESTINATION ${cmake_dir})
