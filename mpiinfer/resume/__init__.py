"""Resume state: finished pieces of a results file, kept on disk until the job has ended well."""
