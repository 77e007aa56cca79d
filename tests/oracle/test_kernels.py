"""Cases generated from an example call, and the golden files written from them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from refflow import oracle
from refflow.oracle import golden


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def softmax(x):
    return torch.softmax(x, 1)


def tiled_softmax(x, bug=""):
    length, wide = x.shape[1], x.float()
    if bug == "strides":
        wide = x.as_strided(x.shape, (length, 1)).float()
    if bug == "padding" and length > 32:
        wide = F.pad(wide, (0, -length % 32))
    weights = (wide - (0 if bug == "overflow" else wide.amax(1, keepdim=True))).exp()
    return (weights / weights.sum(1, keepdim=True))[:, :length].to(x.dtype)


X = normal(4, 64).bfloat16()


def test_a_right_kernel_passes_sizes_strides_and_values():
    report = oracle.check_kernel(tiled_softmax, softmax, X)
    assert {"size 64 as 129", "input 0 transposed", "input 0 large"} <= set(report.passed)
    assert 0 < report.used < 1 and not report.refused


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        ("padding", r"size 64 as 33, shrunk to \(bfloat16\[1, 33\]\)"),
        ("strides", "padded rows"),
        ("overflow", "input 0 large"),
    ],
)
def test_a_bug_that_the_example_hides_is_found_and_shrunk(bug, words):
    oracle.assert_matches(tiled_softmax(X, bug), softmax, X)
    with pytest.raises(oracle.KernelMismatchError, match=words) as caught:
        oracle.check_kernel(lambda x: tiled_softmax(x, bug), softmax, X)
    with pytest.raises(AssertionError):
        oracle.assert_matches(
            tiled_softmax(*caught.value.inputs, bug), softmax, *caught.value.inputs
        )


def test_a_kernel_may_refuse_sizes_and_fixed_ones_are_not_tried():
    def kernel(x):
        assert x.shape[1] % 64 == 0
        return tiled_softmax(x)

    assert "size 64 as 65" in oracle.check_kernel(kernel, softmax, X).refused
    assert not oracle.check_kernel(kernel, softmax, X, fixed=[64]).refused


def test_masks_are_varied():
    def reference(x, mask):
        return (x * mask).sum(1) / mask.sum(1).clamp(min=1)

    x, mask = normal(3, 20).numpy(), np.ones((3, 20), bool)
    with pytest.raises(oracle.KernelMismatchError, match="input 1 false"):
        oracle.check_kernel(lambda x, m: (x * m).sum(1) / m.sum(1, "float32"), reference, x, mask)


def verified(folder, kernel):
    cases = json.loads((folder / "golden" / "manifest.json").read_text())["cases"]
    stored, outputs = load_file(folder / "golden" / cases[0]["file"]), {}
    for case in cases:
        outputs[f"{case['id']}/result"] = kernel(stored[f"{case['id']}/x"]).contiguous()
    save_file(outputs, folder / "outputs.safetensors")
    return golden.verify(folder / "golden", folder / "outputs.safetensors")


def test_golden_files_hold_the_noise_model(tmp_path):
    oracle.check_kernel(None, softmax, X, golden=tmp_path / "golden", strides=False)
    right = verified(tmp_path, tiled_softmax)
    assert right.passed > 20 and not right.faults
    scaled = verified(tmp_path, lambda x: (tiled_softmax(x.float()) * 1.012).bfloat16())
    assert "softmax.0" in {each.id for each in scaled.faults}


def test_golden_files_judge_indices_by_their_scores(tmp_path):
    def last_argmax(x):
        return x.shape[1] - 1 - x.flip(1).argmax(1)

    oracle.check_kernel(None, lambda x: x.argmax(1), X.round(), golden=tmp_path / "golden")
    assert not verified(tmp_path, last_argmax).faults
    assert verified(tmp_path, lambda x: (x.argmax(1) + last_argmax(x)) // 2).faults
