! mpiinfer for Fortran: runs a network from `mpiinfer export` on the CPU.
! Compile this file with your own compiler, and link with libmpiinfer.
!
! `status` is 0, or else mpiinfer_last_error() says what failed. The scores are then all NaN and
! the classes all -1, so that they cannot pass for answers. Many threads may use one model at once.
module mpiinfer
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: int32, int64, real32, real64
  implicit none
  private

  public :: mpiinfer_load, mpiinfer_free, mpiinfer_scores, mpiinfer_classify
  public :: mpiinfer_inputs, mpiinfer_outputs, mpiinfer_precision, mpiinfer_label
  public :: mpiinfer_jacobian, mpiinfer_wrt_count, mpiinfer_wrt, mpiinfer_last_error

  ! Arrays are shaped (features, columns), or else (columns, features).
  integer, parameter, public :: MPIINFER_FEATURES_FIRST = 1, MPIINFER_FEATURES_LAST = 2

  type, public :: mpiinfer_model
    private
    type(c_ptr) :: handle = c_null_ptr
  end type

  ! (model, layout, features(:, :), scores(:, :), status), or for one column
  ! (model, features(:), scores(:), status). Any array section will do, and is not copied.
  interface mpiinfer_scores
    module procedure scores_32, scores_64, column_scores_32, column_scores_64
  end interface

  ! (model, layout, features(:, :), classes(:), status), or for one column
  ! (model, features(:), class, status). Classes count from 0, as in training.
  interface mpiinfer_classify
    module procedure classify_32, classify_64, column_classify_32, column_classify_64
  end interface

  ! (model, layout, features(:, :), scores(:, :), jacobian(:, :, :), status), with the Jacobian
  ! shaped (outputs, inputs, columns) or else (columns, outputs, inputs); or for one column
  ! (model, features(:), scores(:), jacobian(outputs, inputs), status).
  interface mpiinfer_jacobian
    module procedure jacobian_32, jacobian_64, column_jacobian_32, column_jacobian_64
  end interface

  ! (model, class)
  interface mpiinfer_label
    module procedure label_32, label_64
  end interface

  ! The library works out an array's strides from these addresses.
  type, bind(c) :: array_view
    type(c_ptr) :: first, next(2)
    integer(c_int64_t) :: extents(2)
    integer(c_int32_t) :: rank, value_type
  end type

  interface view
    module procedure matrix_32, matrix_64, column_32, column_64, column_of_classes
  end interface

  ! -freal-4-real-8 turns real32 into real64, and two procedures of one kind would clash. Those for
  ! 32 bits then take a kind that the library refuses.
  integer, parameter :: KIND_32 = merge(selected_real_kind(18), real32, &
                                        kind(0.0_real32) == kind(0.0_real64))

  integer, parameter :: BITS(2) = [storage_size(0.0_KIND_32), storage_size(0.0_real64)]
  integer(c_int32_t), parameter :: TYPES(2) = &
      int(merge(0, merge(1, -1, BITS == 64), BITS == 32), c_int32_t)
  integer(c_int32_t), parameter :: TYPE_32 = TYPES(1), TYPE_64 = TYPES(2), TYPE_CLASS = 4
  ! In any kind. With ieee_arithmetic, every call would save and restore the floating-point state.
  integer(int64), parameter :: NAN_BITS(2) = -1

  interface
    integer(c_int) function c_load(path, precision, threads, model) &
        bind(c, name="mpiinfer_load_with")
      import
      character(kind=c_char), intent(in) :: path(*), precision(*)
      integer(c_int), value :: threads
      type(c_ptr), intent(out) :: model
    end function

    subroutine c_free(model) bind(c, name="mpiinfer_free")
      import
      type(c_ptr), value :: model
    end subroutine

    integer(c_int) function c_run(model, layout, features, results) &
        bind(c, name="mpiinfer_fortran_run")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: layout
      type(array_view), intent(in) :: features, results
    end function

    integer(c_int) function c_jacobian(model, layout, features, scores, plane, depth, next) &
        bind(c, name="mpiinfer_fortran_jacobian")
      import
      type(c_ptr), value :: model, next
      integer(c_int), value :: layout
      type(array_view), intent(in) :: features, scores, plane
      integer(c_int64_t), value :: depth
    end function

    pure integer(c_int) function c_wrt_count(model) bind(c, name="mpiinfer_wrt_count")
      import
      type(c_ptr), value :: model
    end function

    pure integer(c_int) function c_wrt(model, k) bind(c, name="mpiinfer_wrt")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: k
    end function

    pure integer(c_int) function c_inputs(model) bind(c, name="mpiinfer_inputs")
      import
      type(c_ptr), value :: model
    end function

    pure integer(c_int) function c_outputs(model) bind(c, name="mpiinfer_outputs")
      import
      type(c_ptr), value :: model
    end function

    pure type(c_ptr) function c_precision(model) bind(c, name="mpiinfer_precision")
      import
      type(c_ptr), value :: model
    end function

    pure type(c_ptr) function c_label(model, index) bind(c, name="mpiinfer_label")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: index
    end function

    pure type(c_ptr) function c_last_error() bind(c, name="mpiinfer_last_error")
      import
    end function

    pure integer(c_size_t) function c_length(text) bind(c, name="strlen")
      import
      type(c_ptr), value :: text
    end function
  end interface

! All are recursive, or flags such as -fno-automatic would make threads share their variables.
contains

  ! `precision` is "auto" (the model's own, and the default), "fp64", "fp32" or "bf16".
  ! `threads` defaults to 1.
  recursive subroutine mpiinfer_load(path, model, status, precision, threads)
    character(*), intent(in) :: path
    type(mpiinfer_model), intent(out) :: model
    integer, intent(out) :: status
    character(*), intent(in), optional :: precision
    integer, intent(in), optional :: threads
    character(40) :: name
    integer(c_int) :: count

    name = "auto"
    if (present(precision)) name = adjustl(precision)
    count = 1
    if (present(threads)) count = int(threads, c_int)
    status = c_load(trim(path)//c_null_char, trim(name)//c_null_char, count, model%handle)
  end subroutine

  recursive subroutine mpiinfer_free(model)
    type(mpiinfer_model), intent(inout) :: model

    call c_free(model%handle)
    model%handle = c_null_ptr
  end subroutine

  recursive pure integer function mpiinfer_inputs(model)
    type(mpiinfer_model), intent(in) :: model

    mpiinfer_inputs = c_inputs(model%handle)
  end function

  recursive pure integer function mpiinfer_outputs(model)
    type(mpiinfer_model), intent(in) :: model

    mpiinfer_outputs = c_outputs(model%handle)
  end function

  ! How many inputs the Jacobian has, or 0 if the file has none.
  recursive pure integer function mpiinfer_wrt_count(model)
    type(mpiinfer_model), intent(in) :: model

    mpiinfer_wrt_count = c_wrt_count(model%handle)
  end function

  ! Which feature the Jacobian's input k is, or else 0. Both count from 1, as array indices do.
  recursive pure integer function mpiinfer_wrt(model, k)
    type(mpiinfer_model), intent(in) :: model
    integer, intent(in) :: k

    mpiinfer_wrt = c_wrt(model%handle, int(k - 1, c_int)) + 1
  end function

  ! These state their length, because gfortran shares a deferred one between threads.
  recursive function mpiinfer_precision(model) result(text)
    type(mpiinfer_model), intent(in) :: model
    character(c_length(c_precision(model%handle))) :: text

    call copy_text(c_precision(model%handle), text)
  end function

  recursive function label_32(model, index) result(text)
    type(mpiinfer_model), intent(in) :: model
    integer(int32), intent(in) :: index
    character(c_length(c_label(model%handle, index))) :: text

    call copy_text(c_label(model%handle, index), text)
  end function

  recursive function label_64(model, index) result(text)
    type(mpiinfer_model), intent(in) :: model
    integer(int64), intent(in) :: index
    character(c_length(c_label(model%handle, int(index, c_int)))) :: text

    text = label_32(model, int(index, int32))
  end function

  recursive function mpiinfer_last_error() result(text)
    character(c_length(c_last_error())) :: text

    call copy_text(c_last_error(), text)
  end function

  recursive subroutine copy_text(address, text)
    type(c_ptr), intent(in) :: address
    character(*), intent(out) :: text
    character(kind=c_char), pointer :: letters(:)
    integer :: i

    call c_f_pointer(address, letters, [len(text)])
    do i = 1, len(text)
      text(i:i) = letters(i)
    end do
  end subroutine

  recursive subroutine scores_32(model, layout, features, scores, status)
    type(mpiinfer_model), intent(in) :: model
    integer, intent(in) :: layout
    real(KIND_32), intent(in), target :: features(:, :)
    real(KIND_32), intent(out), target :: scores(:, :)
    integer, intent(out) :: status

    status = c_run(model%handle, int(layout, c_int), view(features), view(scores))
    if (status /= 0) scores = transfer(NAN_BITS, 0.0_KIND_32)
  end subroutine

  recursive subroutine scores_64(model, layout, features, scores, status)
    type(mpiinfer_model), intent(in) :: model
    integer, intent(in) :: layout
    real(real64), intent(in), target :: features(:, :)
    real(real64), intent(out), target :: scores(:, :)
    integer, intent(out) :: status

    status = c_run(model%handle, int(layout, c_int), view(features), view(scores))
    if (status /= 0) scores = transfer(NAN_BITS, 0.0_real64)
  end subroutine

  recursive subroutine column_scores_32(model, features, scores, status)
    type(mpiinfer_model), intent(in) :: model
    real(KIND_32), intent(in), target :: features(:)
    real(KIND_32), intent(out), target :: scores(:)
    integer, intent(out) :: status

    status = c_run(model%handle, int(MPIINFER_FEATURES_FIRST, c_int), view(features), view(scores))
    if (status /= 0) scores = transfer(NAN_BITS, 0.0_KIND_32)
  end subroutine

  recursive subroutine column_scores_64(model, features, scores, status)
    type(mpiinfer_model), intent(in) :: model
    real(real64), intent(in), target :: features(:)
    real(real64), intent(out), target :: scores(:)
    integer, intent(out) :: status

    status = c_run(model%handle, int(MPIINFER_FEATURES_FIRST, c_int), view(features), view(scores))
    if (status /= 0) scores = transfer(NAN_BITS, 0.0_real64)
  end subroutine

  recursive subroutine jacobian_32(model, layout, features, scores, jacobian, status)
    type(mpiinfer_model), intent(in) :: model
    integer, intent(in) :: layout
    real(KIND_32), intent(in), target :: features(:, :)
    real(KIND_32), intent(out), target :: scores(:, :), jacobian(:, :, :)
    integer, intent(out) :: status
    type(array_view) :: plane
    type(c_ptr) :: next

    plane = empty_plane(shape(jacobian, c_int64_t), TYPE_32)
    next = c_null_ptr
    if (all(shape(jacobian) > 0)) then
      plane = view(jacobian(:, :, 1))
      if (size(jacobian, 3) > 1) next = c_loc(jacobian(1, 1, 2))
    end if
    status = c_jacobian(model%handle, int(layout, c_int), view(features), view(scores), plane, &
                        size(jacobian, 3, c_int64_t), next)
    if (status /= 0) scores = transfer(NAN_BITS, 0.0_KIND_32)
    if (status /= 0) jacobian = transfer(NAN_BITS, 0.0_KIND_32)
  end subroutine

  recursive subroutine jacobian_64(model, layout, features, scores, jacobian, status)
    type(mpiinfer_model), intent(in) :: model
    integer, intent(in) :: layout
    real(real64), intent(in), target :: features(:, :)
    real(real64), intent(out), target :: scores(:, :), jacobian(:, :, :)
    integer, intent(out) :: status
    type(array_view) :: plane
    type(c_ptr) :: next

    plane = empty_plane(shape(jacobian, c_int64_t), TYPE_64)
    next = c_null_ptr
    if (all(shape(jacobian) > 0)) then
      plane = view(jacobian(:, :, 1))
      if (size(jacobian, 3) > 1) next = c_loc(jacobian(1, 1, 2))
    end if
    status = c_jacobian(model%handle, int(layout, c_int), view(features), view(scores), plane, &
                        size(jacobian, 3, c_int64_t), next)
    if (status /= 0) scores = transfer(NAN_BITS, 0.0_real64)
    if (status /= 0) jacobian = transfer(NAN_BITS, 0.0_real64)
  end subroutine

  recursive subroutine column_jacobian_32(model, features, scores, jacobian, status)
    type(mpiinfer_model), intent(in) :: model
    real(KIND_32), intent(in), target :: features(:)
    real(KIND_32), intent(out), target :: scores(:), jacobian(:, :)
    integer, intent(out) :: status

    status = c_jacobian(model%handle, int(MPIINFER_FEATURES_FIRST, c_int), view(features), &
                        view(scores), view(jacobian), 1_c_int64_t, c_null_ptr)
    if (status /= 0) scores = transfer(NAN_BITS, 0.0_KIND_32)
    if (status /= 0) jacobian = transfer(NAN_BITS, 0.0_KIND_32)
  end subroutine

  recursive subroutine column_jacobian_64(model, features, scores, jacobian, status)
    type(mpiinfer_model), intent(in) :: model
    real(real64), intent(in), target :: features(:)
    real(real64), intent(out), target :: scores(:), jacobian(:, :)
    integer, intent(out) :: status

    status = c_jacobian(model%handle, int(MPIINFER_FEATURES_FIRST, c_int), view(features), &
                        view(scores), view(jacobian), 1_c_int64_t, c_null_ptr)
    if (status /= 0) scores = transfer(NAN_BITS, 0.0_real64)
    if (status /= 0) jacobian = transfer(NAN_BITS, 0.0_real64)
  end subroutine

  recursive type(array_view) function empty_plane(extents, value_type) result(v)
    integer(c_int64_t), intent(in) :: extents(3)
    integer(c_int32_t), intent(in) :: value_type

    v = array_view(c_null_ptr, c_null_ptr, extents(:2), 2, value_type)
  end function

  recursive subroutine classify_32(model, layout, features, classes, status)
    type(mpiinfer_model), intent(in) :: model
    integer, intent(in) :: layout
    real(KIND_32), intent(in), target :: features(:, :)
    integer(int32), intent(out), target :: classes(:)
    integer, intent(out) :: status

    status = c_run(model%handle, int(layout, c_int), view(features), view(classes))
    if (status /= 0) classes = -1
  end subroutine

  recursive subroutine classify_64(model, layout, features, classes, status)
    type(mpiinfer_model), intent(in) :: model
    integer, intent(in) :: layout
    real(real64), intent(in), target :: features(:, :)
    integer(int32), intent(out), target :: classes(:)
    integer, intent(out) :: status

    status = c_run(model%handle, int(layout, c_int), view(features), view(classes))
    if (status /= 0) classes = -1
  end subroutine

  recursive subroutine column_classify_32(model, features, class, status)
    type(mpiinfer_model), intent(in) :: model
    real(KIND_32), intent(in), target :: features(:)
    integer(int32), intent(out) :: class
    integer, intent(out) :: status
    integer(int32), target :: classes(1)

    classes = -1
    status = c_run(model%handle, int(MPIINFER_FEATURES_FIRST, c_int), view(features), view(classes))
    class = classes(1)
  end subroutine

  recursive subroutine column_classify_64(model, features, class, status)
    type(mpiinfer_model), intent(in) :: model
    real(real64), intent(in), target :: features(:)
    integer(int32), intent(out) :: class
    integer, intent(out) :: status
    integer(int32), target :: classes(1)

    classes = -1
    status = c_run(model%handle, int(MPIINFER_FEATURES_FIRST, c_int), view(features), view(classes))
    class = classes(1)
  end subroutine

  recursive type(array_view) function matrix_32(a) result(v)
    real(KIND_32), intent(in), target :: a(:, :)

    v = array_view(c_null_ptr, c_null_ptr, shape(a, c_int64_t), 2, TYPE_32)
    if (any(v%extents == 0)) return
    v%first = c_loc(a(1, 1))
    if (v%extents(1) > 1) v%next(1) = c_loc(a(2, 1))
    if (v%extents(2) > 1) v%next(2) = c_loc(a(1, 2))
  end function

  recursive type(array_view) function matrix_64(a) result(v)
    real(real64), intent(in), target :: a(:, :)

    v = array_view(c_null_ptr, c_null_ptr, shape(a, c_int64_t), 2, TYPE_64)
    if (any(v%extents == 0)) return
    v%first = c_loc(a(1, 1))
    if (v%extents(1) > 1) v%next(1) = c_loc(a(2, 1))
    if (v%extents(2) > 1) v%next(2) = c_loc(a(1, 2))
  end function

  recursive type(array_view) function column_32(a) result(v)
    real(KIND_32), intent(in), target :: a(:)

    v = array_view(c_null_ptr, c_null_ptr, [size(a, kind=c_int64_t), 1_c_int64_t], 1, TYPE_32)
    if (v%extents(1) > 0) v%first = c_loc(a(1))
    if (v%extents(1) > 1) v%next(1) = c_loc(a(2))
  end function

  recursive type(array_view) function column_64(a) result(v)
    real(real64), intent(in), target :: a(:)

    v = array_view(c_null_ptr, c_null_ptr, [size(a, kind=c_int64_t), 1_c_int64_t], 1, TYPE_64)
    if (v%extents(1) > 0) v%first = c_loc(a(1))
    if (v%extents(1) > 1) v%next(1) = c_loc(a(2))
  end function

  recursive type(array_view) function column_of_classes(a) result(v)
    integer(int32), intent(in), target :: a(:)

    v = array_view(c_null_ptr, c_null_ptr, [size(a, kind=c_int64_t), 1_c_int64_t], 1, TYPE_CLASS)
    if (v%extents(1) > 0) v%first = c_loc(a(1))
    if (v%extents(1) > 1) v%next(1) = c_loc(a(2))
  end function

end module mpiinfer
