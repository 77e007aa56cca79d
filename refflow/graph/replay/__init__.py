"""Running a graph: node by node, by runs of C kernels, or as CUDA Graphs."""

from refflow.graph.replay.program import Program

__all__ = ["Program"]
