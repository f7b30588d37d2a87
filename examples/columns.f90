! A toy simulation. Each rank holds a share of the columns, and calls the network every time step.
program columns
  use, intrinsic :: iso_fortran_env, only: error_unit, real64
  use mpi
  use mpiinfer
  implicit none

  integer, parameter :: ALL_COLUMNS = 1000, STEPS = 10
  type(mpiinfer_model) :: model
  real(real64), allocatable :: state(:, :), tendency(:, :)
  real(real64) :: total
  character(4096) :: path
  integer :: rank, ranks, first, last, shared, step, i, j, status, ierror

  call MPI_Init(ierror)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, ierror)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, ierror)

  call get_command_argument(1, path)
  call mpiinfer_load(path, model, status)
  call stop_unless_done(status)

  first = rank*ALL_COLUMNS/ranks + 1
  last = (rank + 1)*ALL_COLUMNS/ranks
  allocate (state(mpiinfer_inputs(model), first:last))
  allocate (tendency(mpiinfer_outputs(model), first:last))
  do j = first, last
    state(:, j) = [(sin(real(i*j, real64)), i=1, size(state, 1))]
  end do

  shared = min(size(state, 1), size(tendency, 1))
  do step = 1, STEPS
    call mpiinfer_scores(model, MPIINFER_FEATURES_FIRST, state, tendency, status)
    call stop_unless_done(status)
    state(:shared, :) = state(:shared, :) + 0.1_real64*tendency(:shared, :)
  end do

  call MPI_Reduce(sum(state**2), total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, 0, MPI_COMM_WORLD, ierror)
  if (rank == 0) print "(a, es14.7)", "Sum of squares", total
  call mpiinfer_free(model)
  deallocate (state, tendency)
  call MPI_Finalize(ierror)

contains

  subroutine stop_unless_done(outcome)
    integer, intent(in) :: outcome

    if (outcome == 0) return
    write (error_unit, "(a)") mpiinfer_last_error()
    call MPI_Abort(MPI_COMM_WORLD, 1, ierror)
  end subroutine

end program
