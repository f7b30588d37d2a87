"""The timing record and its renderings."""
