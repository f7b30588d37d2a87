! Each form of mpiinfer_jacobian must give the bits in expected.bin: 9 inputs, 6 outputs, 4 of --wrt.
program jacobian_host
  use, intrinsic :: iso_fortran_env, only: int32, real32, real64
  use mpiinfer
  implicit none

  integer, parameter :: N = 50, FIRST = MPIINFER_FEATURES_FIRST, LAST = MPIINFER_FEATURES_LAST
  type(mpiinfer_model) :: model
  real(real32) :: x(9, N), y(6, N), expected(6, 4, N), scores(6, N), found(6, 4, N)
  real(real32) :: padded(13, 5, N + 2)
  real(real64) :: wide_scores(N, 6), turned(N, 6, 4)
  integer :: unit, status, k

  open (newunit=unit, file="expected.bin", access="stream", action="read")
  read (unit) x, y, expected
  call mpiinfer_load("model.mpiinfer", model, status)
  print "(*(i2))", mpiinfer_wrt_count(model), [(mpiinfer_wrt(model, k), k=1, 5)]

  call mpiinfer_jacobian(model, FIRST, x, scores, found, status)
  call require_same([scores, found], [y, expected])
  padded = 0
  call mpiinfer_jacobian(model, FIRST, x, scores, padded(12:2:-2, 2:, 2:N + 1), status)
  call require_same([padded(12:2:-2, 2:, 2:N + 1)], [expected])
  if (count(abs(padded) > 0) /= count(abs(expected) > 0)) error stop "it wrote into the gaps"
  call mpiinfer_jacobian(model, LAST, real(transpose(x), real64), wide_scores, turned, status)
  call require_same([real(reshape(turned, [6, 4, N], order=[3, 1, 2]), real32)], [expected])
  call mpiinfer_jacobian(model, x(:, 7), scores(:, 1), found(:, :, 1), status)
  call require_same([scores(:, 1), found(:, :, 1)], [y(:, 7), expected(:, :, 7)])
  call mpiinfer_jacobian(model, FIRST, x(:, :0), scores(:, :0), found(:, :, :0), status)
  if (status /= 0) error stop "no columns is no failure"

  call mpiinfer_jacobian(model, FIRST, x, scores, found(:, :3, :), status)
  print "(a)", mpiinfer_last_error()
  call mpiinfer_jacobian(model, x(:, 1), scores(:, 1), padded(:4, :, 1), status)
  print "(a)", mpiinfer_last_error()
  if (any(abs(found(:, :3, :)) >= 0)) error stop "a failure must leave NaN"

contains

  subroutine require_same(values, others)
    real(real32), intent(in) :: values(:), others(:)

    if (status /= 0 .or. any(transfer(values, [0_int32]) /= transfer(others, [0_int32]))) &
      error stop "the bits differ"
  end subroutine

end program
