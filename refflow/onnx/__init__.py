"""Export to ONNX. Only `export` needs the `onnx` package, which the extra `[onnx]` installs."""

from refflow.graph.export_flag import is_in_onnx_export
from refflow.onnx.errors import OnnxExporterError
from refflow.onnx.exporting import ONNXProgram, TrainingMode, export

__all__ = ["ONNXProgram", "OnnxExporterError", "TrainingMode", "export", "is_in_onnx_export"]
