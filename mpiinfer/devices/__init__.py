"""What a host has to compute with, and which of its ranks gets which GPU. No MPI."""
