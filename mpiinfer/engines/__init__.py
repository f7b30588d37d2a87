"""A network and rows in, results out. No files, and no MPI."""
