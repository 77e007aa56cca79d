"""Cases for reductions, scans and sorting."""
