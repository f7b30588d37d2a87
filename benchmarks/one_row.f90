! Each line of output is a round: the seconds for one row's scores, and for them with the Jacobian.
program one_row
  use, intrinsic :: iso_fortran_env, only: int64, real32, real64
  use mpiinfer
  implicit none

  integer, parameter :: ROUNDS = 41, ROWS = 4096
  type(mpiinfer_model) :: model
  real(real32) :: x(8, ROWS), plain(4), scores(4), jacobian(4, 8)
  integer(int64) :: times(3), rate
  integer :: round, row, status

  call mpiinfer_load("model.mpiinfer", model, status)
  call random_number(x)
  do round = 1, ROUNDS
    call system_clock(times(1), rate)
    do row = 1, ROWS
      call mpiinfer_scores(model, x(:, row), plain, status)
    end do
    call system_clock(times(2))
    do row = 1, ROWS
      call mpiinfer_jacobian(model, x(:, row), scores, jacobian, status)
    end do
    call system_clock(times(3))
    if (.not. all(abs(scores - plain) <= 0)) error stop "the answers differ"
    print *, real(times(2:) - times(:2), real64)/real(rate, real64)/ROWS
  end do
end program
