"""Why a model cannot be exported, and where in it the cause lies."""

from __future__ import annotations

from typing import NamedTuple


class OnnxExporterError(RuntimeError):
    """The model does something that the file could not repeat. Nothing has been written."""


class InexpressibleError(Exception):
    """One call has no form in ONNX. That matters only if an output depends on it."""


class Origin(NamedTuple):
    """The public op that the user's code called, and the line of that call."""

    op: str = ""
    line: str = ""

    def error(self, reason: str) -> OnnxExporterError:
        subject = f"{self.op}()" if self.op else "the model"
        place = f" at {self.line}" if self.line else ""
        return OnnxExporterError(f"cannot export {subject}{place}: {reason}")
