"""Ops that combine the elements along some dims: sums, extrema, scans, sorting and counting."""
