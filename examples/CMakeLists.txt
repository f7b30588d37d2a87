cmake_minimum_required(VERSION 3.18)
project(mpiinfer_examples LANGUAGES C Fortran)

find_package(mpiinfer REQUIRED)
find_package(MPI REQUIRED COMPONENTS Fortran)

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE mpiinfer::mpiinfer)

add_executable(columns columns.f90 ${mpiinfer_FORTRAN_SOURCE})
target_link_libraries(columns PRIVATE mpiinfer::mpiinfer MPI::MPI_Fortran)
