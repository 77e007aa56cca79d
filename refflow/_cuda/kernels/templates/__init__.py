"""Generic kernels that many primitives instantiate, and the loop geometry that they share."""
