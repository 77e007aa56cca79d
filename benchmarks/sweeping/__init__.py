"""A sweep over all ops, dtypes, sizes and layouts, which finds performance cliffs."""
