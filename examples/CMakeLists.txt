cmake_minimum_required(VERSION 3.18)
project(mpiinfer_examples LANGUAGES C)

find_package(mpiinfer REQUIRED)

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE mpiinfer::mpiinfer)

include(CheckLanguage)
check_language(Fortran)
if(CMAKE_Fortran_COMPILER)
  enable_language(Fortran)
  find_package(MPI COMPONENTS Fortran)
endif()
if(MPI_Fortran_FOUND)
  add_executable(columns columns.f90 ${mpiinfer_FORTRAN_SOURCE})
  target_link_libraries(columns PRIVATE mpiinfer::mpiinfer MPI::MPI_Fortran)
endif()
