"""Kernels for scans, sorting and statistics. Plain reductions are in `formulas.py`."""
