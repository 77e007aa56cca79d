"""Exports a model, has ONNX check the file, and runs it in ONNX Runtime beside refflow."""

import io

import numpy as np
import onnx
import onnxruntime

import refflow
from refflow.core.trees import tree_leaves


class Exported:
    def __init__(self, model, args, optimized=True, **options):
        file = io.BytesIO()
        refflow.onnx.export(model, args, file, **options)
        self.model, self.proto = model, onnx.load_from_string(file.getvalue())
        onnx.checker.check_model(self.proto, full_check=True)
        self.session = session_of(file.getvalue(), optimized)

    @property
    def operators(self):
        return [node.op_type for node in self.proto.graph.node]

    def __call__(self, *args):
        names = [each.name for each in self.session.get_inputs()]
        tensors = [x for x in tree_leaves(args) if isinstance(x, refflow.Tensor)]
        arrays = [x.detach().contiguous().numpy() for x in tensors]
        return self.session.run(None, dict(zip(names, arrays, strict=True)))

    def assert_matches(self, *args):
        found = self(*args)
        with refflow.no_grad():
            expected = [x for x in tree_leaves(self.model(*args)) if x is not None]
        for actual, wanted in zip(found, expected, strict=True):
            assert_close(actual, wanted.detach().numpy())


def session_of(model, optimized=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def assert_close(actual, expected, label=""):
    """Floats agree to half their digits: rounding is far below that, and any slip far above."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, label)
        return
    half_the_digits = float(np.finfo(expected.dtype).eps) ** 0.5
    finite = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    typical = np.median(finite[finite > 0]) if finite.any() else 1
    np.testing.assert_allclose(
        actual, expected, half_the_digits, half_the_digits * typical, err_msg=label
    )
