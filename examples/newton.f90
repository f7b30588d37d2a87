! Finds the inputs for which a network gives a wanted output, by Newton's method.
! The network must have as many outputs as inputs:
!   mpiinfer export model.onnx --precision fp64 --jacobian -o model.mpiinfer
program newton
  use, intrinsic :: iso_fortran_env, only: error_unit, real64
  use mpiinfer
  implicit none

  type(mpiinfer_model) :: model
  real(real64), allocatable :: x(:), y(:), wanted(:), jacobian(:, :)
  character(4096) :: path
  integer :: n, i, step, status

  call get_command_argument(1, path)
  call mpiinfer_load(path, model, status)
  call check(status)
  n = mpiinfer_inputs(model)
  if (mpiinfer_precision(model) /= "fp64" .or. mpiinfer_outputs(model) /= n .or. &
      any([(mpiinfer_wrt(model, i) /= i, i=1, n)])) &
    error stop "export a square network with --precision fp64 --jacobian, and no --wrt"
  allocate (y(n), wanted(n), jacobian(n, n))

  ! An output that the network can give, so that there is a solution.
  call mpiinfer_scores(model, [(0.5_real64/i, i=1, n)], wanted, status)
  call check(status)

  x = [(0.0_real64, i=1, n)]
  do step = 0, 20
    call mpiinfer_jacobian(model, x, y, jacobian, status)
    call check(status)
    print "(a, i3, a, es10.2)", "Step", step, ", residual", norm2(y - wanted)
    if (norm2(y - wanted) <= 1e-14_real64*norm2(wanted)) exit
    x = x - solved(jacobian, y - wanted)
  end do
  if (step > 20) error stop "it did not converge; start nearer to the solution"
  print "(a, *(f18.14))", "Inputs", x
  call mpiinfer_free(model)

contains

  subroutine check(code)
    integer, intent(in) :: code

    if (code == 0) return
    write (error_unit, "(a)") mpiinfer_last_error()
    error stop
  end subroutine

  ! Gauss-Jordan elimination with pivoting. A real program would call LAPACK.
  function solved(matrix, right) result(solution)
    real(real64), intent(in) :: matrix(:, :), right(:)
    real(real64) :: solution(n), both(n, n + 1)
    integer :: column, row

    both = reshape([matrix, right], shape(both))
    do column = 1, n
      row = column - 1 + maxloc(abs(both(column:, column)), 1)
      if (row /= column) both([column, row], :) = both([row, column], :)
      both(column, :) = both(column, :)/both(column, column)
      do row = 1, n
        if (row /= column) both(row, :) = both(row, :) - both(row, column)*both(column, :)
      end do
    end do
    solution = both(:, n + 1)
  end function

end program
