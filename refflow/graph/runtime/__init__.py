"""Runs graphs: as one call of C, as CUDA Graphs, or node by node."""
