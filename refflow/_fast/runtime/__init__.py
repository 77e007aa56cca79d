"""Loads the C extension, allocates memory, and passes arguments to the kernels."""
