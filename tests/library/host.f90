! Passes arrays and sections both ways round, and prints the messages of calls that must fail.
! It reads model.mpiinfer, and expected.bin: 50 rows of 9 values, their 6 scores, and their classes.
program host
  use, intrinsic :: iso_fortran_env, only: int32, real32, real64
  use, intrinsic :: ieee_arithmetic, only: ieee_is_nan
  use mpiinfer
  implicit none

  integer, parameter :: N = 50, FIRST = MPIINFER_FEATURES_FIRST, LAST = MPIINFER_FEATURES_LAST
  type(mpiinfer_model) :: model
  real(real32) :: x(9, N), expected(6, N), y(6, N), turned(N, 6)
  real(real64) :: wide(-2:30, 0:3*N), fields(2, N, 9), y64(6, N)
  integer(int32) :: expected_classes(N), classes(N), spaced(2*N)
  character(100) :: padded = "model.mpiinfer"
  integer :: unit, status, j

  open (newunit=unit, file="expected.bin", access="stream", action="read")
  read (unit) x, expected, expected_classes
  close (unit)

  call mpiinfer_scores(model, FIRST, x, y, status)
  call show_failure()
  call mpiinfer_load("none.mpiinfer", model, status)
  call show_failure()
  call mpiinfer_load(padded, model, status, precision="fp32", threads=2)
  call require(mpiinfer_inputs(model) == 9 .and. mpiinfer_outputs(model) == 6, "sizes")
  print "(3a)", mpiinfer_precision(model), mpiinfer_label(model, 5), mpiinfer_label(model, -1)

  call mpiinfer_scores(model, FIRST, x, y, status)
  call require_scores(y, "real32, features first")
  call mpiinfer_scores(model, LAST, transpose(x), turned, status)
  call require_scores(transpose(turned), "real32, features last")

  wide = 7
  wide(1:9, 1:N) = x
  call mpiinfer_scores(model, FIRST, wide(1:9, 1:N), wide(10:15, 1:N), status)
  call require_scores(real(wide(10:15, 1:N), real32), "neighbouring sections")
  wide(18:2:-2, 3*N:1:-3) = x
  call mpiinfer_scores(model, FIRST, wide(18:2:-2, 3*N:1:-3), y64(6:1:-1, N:1:-1), status)
  call require_scores(real(y64(6:1:-1, N:1:-1), real32), "backward strides")
  fields(1, :, :) = transpose(x)
  call mpiinfer_scores(model, LAST, fields(1, :, :), fields(2, :, :6), status)
  call require_scores(real(transpose(fields(2, :, :6)), real32), "interleaved sections")
  call mpiinfer_scores(model, FIRST, x(:, 1:0), y(:, 1:0), status)
  call require(.true., "no columns")

  y = 0
  y64 = 0
  !$omp parallel do private(status) num_threads(3)
  do j = 1, N
    call mpiinfer_scores(model, x(:, j), y(:, j), status)
    call mpiinfer_scores(model, fields(1, j, :), y64(:, j), status)
    call mpiinfer_classify(model, x(:, j), classes(j), status)
    call mpiinfer_classify(model, fields(1, j, :), spaced(j), status)
  end do
  call require(all(classes == expected_classes .and. spaced(:N) == classes), "a class at a time")
  classes = 0
  call require_scores(y, "a column at a time")
  call require_scores(real(y64, real32), "a strided column at a time")

  call mpiinfer_classify(model, FIRST, x, classes, status)
  call require(all(classes == expected_classes), "classes")
  call mpiinfer_classify(model, LAST, fields(1, :, :), spaced(::2), status)
  call require(all(spaced(::2) == expected_classes), "strided classes")

  call mpiinfer_scores(model, LAST, x, y, status)
  call show_failure()
  if (.not. all(ieee_is_nan(y))) error stop "a failure left scores"
  call mpiinfer_scores(model, FIRST, x, y(:, 2:), status)
  call show_failure()
  call mpiinfer_scores(model, x(:, 1), y(:5, 1), status)
  call show_failure()
  call mpiinfer_scores(model, 0, x, y, status)
  call show_failure()
  call mpiinfer_classify(model, FIRST, x, spaced, status)
  call show_failure()
  if (any(spaced /= -1)) error stop "a failure left classes"
  call mpiinfer_free(model)
  call mpiinfer_free(model)

contains

  subroutine require(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what

    if (holds .and. status == 0) return
    print *, what, ": ", mpiinfer_last_error()
    error stop
  end subroutine

  subroutine require_scores(scores, what)
    real(real32), intent(in) :: scores(:, :)
    character(*), intent(in) :: what

    call require(all(transfer(scores, [0]) == transfer(expected, [0])), what)
  end subroutine

  subroutine show_failure()
    if (status == 0) error stop "a bad call passed"
    print "(a)", mpiinfer_last_error()
  end subroutine

end program
