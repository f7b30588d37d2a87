"""The timing record, what follows from it, and its text and HTML. No job, MPI or readers."""
