! Written with plain reals, as a code that is built with -freal-4-real-8 is.
program default_reals
  use mpiinfer
  implicit none
  type(mpiinfer_model) :: model
  real :: state(3, 120), scores(2, 120)
  integer :: status, unit

  open (newunit=unit, file="rows.bin", access="stream")
  read (unit) state
  call mpiinfer_load("model.mpiinfer", model, status)
  call mpiinfer_scores(model, MPIINFER_FEATURES_FIRST, state, scores, status)
  write (unit) scores
  close (unit)
  print "(a)", mpiinfer_precision(model)//mpiinfer_last_error()
  call mpiinfer_free(model)
end program
