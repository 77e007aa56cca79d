"""The errors of an export, and where in the model their cause lies."""

from __future__ import annotations

from typing import NamedTuple


class OnnxExporterError(RuntimeError):
    """The model does something that a file could not repeat. Nothing has been written."""


class InexpressibleError(Exception):
    """One call has no form in ONNX. That matters only if an output depends on it."""


class Origin(NamedTuple):
    """The public op that the user's code called, and the line of that call."""

    op: str = ""
    line: str = ""

    def __str__(self) -> str:
        subject = f"{self.op}()" if self.op else "the model"
        return f"{subject} at {self.line}" if self.line else subject

    def error(self, reason: str) -> OnnxExporterError:
        return OnnxExporterError(f"cannot export {self}: {reason}")
