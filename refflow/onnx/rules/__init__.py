"""How primitives and a few ops are written in ONNX. Importing a family registers its rules."""

from refflow.onnx.rules import (  # noqa: F401
    dynamic_ops,
    indexing,
    layers,
    packed_sequences,
    pointwise,
    random,
    recurrences,
    reductions,
    windows,
)
from refflow.onnx.rules.table import OP_RULES, RULES

__all__ = ["OP_RULES", "RULES"]
