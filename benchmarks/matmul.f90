! Times libmpiinfer beside plain matmul layers with ReLU between them, in the same rounds.
! Arguments: the exported network, its layers and rows as benchmarks/calls.py writes them, a batch.
! Each line of output is a round: the seconds a call, of the library and of each form of matmul.
program matmul_benchmark
  use, intrinsic :: iso_fortran_env, only: int32, int64, real32, real64
  use mpiinfer
  implicit none

  type :: layer
    real(real32), allocatable :: weight(:, :), turned(:, :), bias(:)
    real(real32), allocatable :: by_column(:, :), by_row(:, :)  ! room for its outputs
  end type

  integer, parameter :: ROUNDS = 21, FORMS = 3
  type(layer), allocatable :: layers(:)
  type(mpiinfer_model) :: model
  real(real32), allocatable :: rows(:, :, :), turned_rows(:, :, :), ours(:, :)
  real(real64) :: seconds(FORMS)
  character(4096) :: argument
  integer :: batch, batches, last, round, form, at, status
  integer(int64) :: start, finish, rate

  call get_command_argument(1, argument)
  call mpiinfer_load(argument, model, status)
  if (status /= 0) error stop mpiinfer_last_error()
  call get_command_argument(3, argument)
  read (argument, *) batch
  call get_command_argument(2, argument)
  call read_layers_and_rows(trim(argument))
  allocate (ours(mpiinfer_outputs(model), batch))

  do round = 1, ROUNDS
    do form = 1, FORMS
      call system_clock(start, rate)
      do at = 1, batches
        select case (form)
        case (1)
          call mpiinfer_scores(model, MPIINFER_FEATURES_FIRST, rows(:, :, at), ours, status)
        case (2)
          call features_first(rows(:, :, at))
        case (3)
          call features_last(turned_rows(:, :, at))
        end select
      end do
      call system_clock(finish)
      seconds(form) = real(finish - start, real64)/real(rate, real64)/batches
    end do
    call require_same(layers(last)%by_column)
    call require_same(transpose(layers(last)%by_row))
    print *, seconds
  end do

contains

  subroutine read_layers_and_rows(path)
    character(*), intent(in) :: path
    integer(int32) :: count, sizes(2)
    integer :: unit, i

    open (newunit=unit, file=path, access="stream", action="read")
    read (unit) count
    last = count
    allocate (layers(last))
    do i = 1, last
      associate (l => layers(i))
        read (unit) sizes
        allocate (l%turned(sizes(2), sizes(1)), l%bias(sizes(1)))
        allocate (l%by_column(sizes(1), batch), l%by_row(batch, sizes(1)))
        read (unit) l%turned, l%bias
        l%weight = transpose(l%turned)
      end associate
    end do
    read (unit) count
    batches = count/batch
    allocate (rows(mpiinfer_inputs(model), batch, batches))
    read (unit) rows
    close (unit)
    turned_rows = reshape(rows, [batch, size(rows, 1), batches], order=[2, 1, 3])
  end subroutine

  subroutine multiply(weight, x, y)
    real(real32), intent(in), contiguous :: weight(:, :), x(:, :)
    real(real32), intent(out), contiguous :: y(:, :)

    if (batch == 1) then
      y(:, 1) = matmul(weight, x(:, 1))
    else
      y = matmul(weight, x)
    end if
  end subroutine

  subroutine features_first(x)
    real(real32), intent(in), contiguous :: x(:, :)
    integer :: i, j

    do i = 1, last
      associate (y => layers(i)%by_column)
        if (i == 1) call multiply(layers(i)%weight, x, y)
        if (i > 1) call multiply(layers(i)%weight, layers(max(i - 1, 1))%by_column, y)
        do j = 1, batch
          y(:, j) = y(:, j) + layers(i)%bias
          if (i < last) y(:, j) = max(y(:, j), 0.0_real32)
        end do
      end associate
    end do
  end subroutine

  subroutine multiply_turned(x, turned, y)
    real(real32), intent(in), contiguous :: x(:, :), turned(:, :)
    real(real32), intent(out), contiguous :: y(:, :)

    y = matmul(x, turned)
  end subroutine

  subroutine features_last(x)
    real(real32), intent(in), contiguous :: x(:, :)
    integer :: i, j

    do i = 1, last
      associate (y => layers(i)%by_row)
        if (i == 1) call multiply_turned(x, layers(i)%turned, y)
        if (i > 1) call multiply_turned(layers(max(i - 1, 1))%by_row, layers(i)%turned, y)
        do j = 1, size(y, 2)
          y(:, j) = y(:, j) + layers(i)%bias(j)
          if (i < last) y(:, j) = max(y(:, j), 0.0_real32)
        end do
      end associate
    end do
  end subroutine

  subroutine require_same(theirs)
    real(real32), intent(in) :: theirs(:, :)

    if (.not. all(abs(ours - theirs) <= 2e-5*maxval(abs(theirs)))) error stop "the answers differ"
  end subroutine

end program
