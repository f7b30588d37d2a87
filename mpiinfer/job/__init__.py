"""The MPI world, each rank's share, and the run. Nothing else imports mpi4py."""
