"""Says which C kernel runs each primitive. The kernels themselves are in `../csrc/kernels/`."""
