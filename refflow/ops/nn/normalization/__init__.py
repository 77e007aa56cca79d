"""The normalization functions."""
