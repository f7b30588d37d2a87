"""CSV and TSV. pyarrow parses the values; this package finds the header, and where rows start."""
