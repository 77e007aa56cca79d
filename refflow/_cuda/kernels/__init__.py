"""Chooses and configures a kernel of `cuda_src/` for each primitive."""
