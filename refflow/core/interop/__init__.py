"""Sharing memory with NumPy, with other libraries and with other processes."""
