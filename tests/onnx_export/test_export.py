"""`export`'s arguments and errors, and what it leaves behind."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from exported import Exported, assert_close, session_of

import refflow
from refflow import nn
from refflow.nn import functional as F
from refflow.onnx import OnnxExporterError, TrainingMode, export, protobuf

X = refflow.arange(24.0).view(2, 3, 4) / 24


def model():
    return nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(300, 2))


def names(entries):
    return [each.name for each in entries]


@pytest.mark.parametrize(
    ("function", "op", "reason"),
    [
        (lambda x: refflow.linalg.svdvals(x), "svdvals", "has no form in ONNX"),
        (lambda x: x.erfinv().relu() + 1, "erfinv", "has no form in ONNX"),
        (lambda x: refflow.fft.rfft(x).abs(), "rfft", "has no form in ONNX"),
        (lambda x: x[x > 0.5], "__getitem__", "reads a tensor's values"),
        (lambda x: x if x.sum() > 0 else -x, None, "reads a tensor's values"),
        (lambda x: F.max_pool1d(x.long(), 2), "max_pool1d", "only for floats"),
        (lambda x: F.conv1d(x.bfloat16(), x.bfloat16()), "conv1d", "does not take bfloat16"),
    ],
)
def test_an_error_names_the_op_and_the_line_and_leaves_the_old_file(function, op, reason, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(OnnxExporterError, match=reason) as caught:
        export(function, X, path)
    subject = f"{op}()" if op else "the model"
    assert f"{subject} at {__file__}:{function.__code__.co_firstlineno}:" in str(caught.value)
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"old")]


def test_an_op_that_onnx_lacks_may_be_unused_or_work_on_weights_alone():
    weight = refflow.eye(4) + X[0].T @ X[0]
    Exported(lambda x: (x.lgamma(), x @ weight.inverse())[1], X).assert_matches(X * 2)


def test_a_module_is_exported_in_eval_mode_and_left_as_it_was():
    net = model()
    net[2].eval()
    exported = Exported(net, X)
    assert [each.training for each in net] == [True, True, False, True]
    net.eval()
    exported.assert_matches(X)


def test_an_export_in_training_changes_neither_buffers_nor_inputs():
    net, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3)), X - 0.5
    before = {name: each.clone() for name, each in net.state_dict().items()}
    exported = Exported(net, x, training=TrainingMode.TRAINING, dynamic_shapes=[{0: "batch"}])
    assert x.equal(X - 0.5)
    assert all(each.equal(before[name]) for name, each in net.state_dict().items())
    exported.assert_matches(refflow.randn(5, 3, 4))


def test_draws_are_independent_and_have_their_distribution():
    def draws(x):
        return F.dropout(x, 0.25), refflow.randn_like(x), refflow.randn_like(x), x.uniform_(2, 4)

    count = 40_000
    exported = Exported(draws, refflow.ones(8), dynamic_shapes=[{0: "n"}])
    dropped, first, second, uniform = exported(refflow.ones(count))
    assert set(dropped) == {0, np.float32(4 / 3)}
    assert uniform.min() >= 2 and uniform.max() <= 4
    # Each of these has mean 0, and a standard deviation of at most 1.
    for sample in dropped - 1, first, first * second, (first**2 - 1) / 2, uniform - 3:
        assert abs(sample.mean()) < 6 / count**0.5


def test_arguments_may_be_nested_keywords_or_no_tensors():
    def function(pair, scale, *, bias, flag=False):
        return {"sum": pair[0] + pair[1] * scale + bias, "none": None, "rest": [flag, pair[0]]}

    options = {"dynamic_shapes": {"pair": [{0: "n"}, ["n", None, None]], "bias": None}}
    keywords = {"bias": X[0], "flag": True}
    for made in (
        export(function, ([X, X], 2), kwargs=keywords, **options),
        export(function, ([X, X], 2, keywords), **options),
    ):
        graph = made.model_proto.graph
        assert names(graph.input) == ["pair_0", "pair_1", "bias"]
        a, b, bias = X[:1].numpy(), X[1:].numpy(), X[1].numpy()
        session = session_of(made.model_proto.SerializeToString())
        total, flag, same = session.run(None, {"pair_0": a, "pair_1": b, "bias": bias})
        assert_close(total, a + b * 2 + bias)
        assert flag and np.array_equal(same, a)


def test_weights_keep_their_names_and_can_be_left_out():
    net, x = model().eval(), X[0].T @ X[0, :, :3] @ X[0]
    net[1] = nn.BatchNorm1d(300).eval()
    state = {name: each.numpy() for name, each in net.state_dict().items() if each.ndim}
    assert set(names(export(net, x).model_proto.graph.initializer)) == state.keys()
    listed = export(net, x, keep_initializers_as_inputs=True).model_proto.graph
    assert set(names(listed.input)) == {"input", *names(listed.initializer)}
    bare = export(net, x, export_params=False).model_proto
    assert not bare.graph.initializer
    (found,) = session_of(bare.SerializeToString()).run(None, {"input": x.numpy(), **state})
    assert_close(found, net(x).detach().numpy())


def test_weights_are_rearranged_beforehand_unless_folding_is_off():
    assert "Transpose" not in Exported(model(), X).operators
    assert "Transpose" in Exported(model(), X, do_constant_folding=False).operators


def test_weights_too_large_for_one_file_get_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(protobuf, "LARGEST_MESSAGE", 1000)
    net, path = model().eval(), tmp_path / "large.onnx"
    with pytest.raises(OnnxExporterError, match="external_data"):
        export(net, X, path, external_data=False)
    export(net, X, path)
    assert {each.name for each in tmp_path.iterdir()} == {"large.onnx", "large.onnx.data"}
    onnx.checker.check_model(path, full_check=True)
    assert_close(session_of(path).run(None, {"input": X.numpy()})[0], net(X).detach().numpy())


def test_the_file_does_not_depend_on_the_backend():
    net, files = nn.TransformerEncoderLayer(4, 2, 8, activation=F.silu), set()
    for backend in ("reference", "fast"):
        with refflow.set_backend(backend):
            files.add(export(net, X).model_proto.SerializeToString())
    assert len(files) == 1


@pytest.mark.parametrize(
    ("options", "error", "fact"),
    [
        ({"opset_version": 11}, ValueError, "from 13 to"),
        ({"input_names": ["a", "b"]}, ValueError, "2 names, for 1"),
        ({"input_names": "a"}, TypeError, "a list of names"),
        ({"input_names": ["a"], "output_names": ["a"]}, ValueError, "both named 'a'"),
        ({"dynamic_axes": {"typo": [0]}}, ValueError, "typo"),
        ({"dynamic_axes": {"input": [3]}}, ValueError, "no dim 3"),
        ({"dynamic_axes": {"input": {0: "n", 1: "n"}}}, ValueError, "both 2 and 3"),
        ({"dynamic_shapes": {"typo": {0: "n"}}}, ValueError, "typo"),
        ({"dynamic_shapes": [None, None]}, ValueError, "2 entries"),
        ({"training": True}, TypeError, "TrainingMode"),
    ],
)
def test_a_bad_argument_is_named(options, error, fact):
    with pytest.raises(error, match=fact):
        export(model(), X, **options)


def test_a_lazy_module_must_have_run():
    with pytest.raises(ValueError, match="'weight' is not initialised"):
        export(nn.LazyLinear(2), X)


def test_a_model_can_tell_that_it_is_being_exported():
    seen = []
    export(lambda x: seen.append(refflow.onnx.is_in_onnx_export()) or x, X)
    assert seen == [True] and not refflow.onnx.is_in_onnx_export()


def test_it_is_loaded_lazily_is_torch_onnx_and_says_what_to_install():
    def program():
        import sys

        import refflow.compat

        assert "refflow.onnx" not in sys.modules
        sys.modules["onnx"] = None
        refflow.compat.install()
        import torch.onnx

        torch.onnx.export(torch.nn.ReLU(), torch.ones(1))

    source = f"if True:\n{inspect.getsource(program)}program()"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert '`pip install ".[onnx]"` in a clone' in done.stderr.splitlines()[-1]


def test_the_manual_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)


def test_a_mask_whose_true_is_255_is_stored_as_onnx_defines_bools():
    mask = refflow.from_numpy(np.uint8([255, 0, 2, 1]).view(bool))
    exported = Exported(lambda x: (x > 0.5) ^ mask, (X,))
    assert bytes([1, 0, 1, 1]) in [each.raw_data for each in exported.proto.graph.initializer]
    exported.assert_matches(X)
