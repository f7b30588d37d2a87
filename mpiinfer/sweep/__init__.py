"""`mpiinfer sweep`: a plan of commands, run one at a time."""
