"""One job, from its files to its timing record. Start at `run.run_job`."""
