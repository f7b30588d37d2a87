"""Model files in, networks out."""
