"""Graphs: code is captured as a list of primitives, improved by passes, and replayed."""

from refflow.graph.compiled import CaptureError, EagerWarning
from refflow.graph.compiling import OptimizedModule, compile

__all__ = ["CaptureError", "EagerWarning", "OptimizedModule", "compile"]
