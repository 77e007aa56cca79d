"""Export to ONNX. Only `export` needs the `onnx` package, which the extra `[onnx]` installs."""

from refflow.onnx.errors import OnnxExporterError
from refflow.onnx.exporting import ONNXProgram, TrainingMode, export
from refflow.onnx.tracer import is_in_onnx_export

__all__ = ["ONNXProgram", "OnnxExporterError", "TrainingMode", "export", "is_in_onnx_export"]
