"""How each primitive is written in ONNX's operators. Importing a family registers its rules."""

from refflow.onnx.rules import draws, indexing, layers, pointwise, recurrences, reductions, windows  # noqa: F401
from refflow.onnx.rules.table import RULES

__all__ = ["RULES"]
