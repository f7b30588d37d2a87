"""The ranks of a job: starting MPI, messages, and stopping together. Only this loads mpi4py."""
