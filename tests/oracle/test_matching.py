import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import refflow as rf
from refflow.oracle import Profile, assert_matches


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def online_attention(q, k, v, block=16, rescales=True):
    """A block of keys at a time, in float32."""
    top = np.full((len(q), 1), -np.inf, "float32")
    total, result = np.zeros_like(top), np.zeros_like(q)
    for start in range(0, len(k), block):
        scores = q @ k[start : start + block].T / np.float32(q.shape[1] ** 0.5)
        old, top = top, np.maximum(top, scores.max(1, keepdims=True))
        weights, fade = np.exp(scores - top), np.exp(old - top)
        total = total * fade + weights.sum(1, keepdims=True)
        result = result * (fade if rescales else 1) + weights @ v[start : start + block]
    return result / total


QKV = normal(20, 32), normal(100, 32), normal(100, 32)[::-1]


def test_a_fused_kernel_is_held_to_a_plain_function():
    assert_matches(online_attention(*QKV), attention, *QKV)
    with pytest.raises(AssertionError, match="times its bound"):
        assert_matches(online_attention(*QKV, rescales=False), attention, *QKV)
    with pytest.raises(AssertionError, match="inaccurate"):
        assert_matches(online_attention(*QKV) * np.float32(1.0002), attention, *QKV)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_torch_tensors_of_any_float_are_taken(dtype):
    q, k, v = (torch.tensor(each.copy()).to(dtype).requires_grad_() for each in QKV)
    assert_matches(torch.nn.functional.scaled_dot_product_attention(q, k, v), attention, q, k, v)
    with pytest.raises(AssertionError, match="wrong value"):
        assert_matches(attention(q, k, v.flip(0)) * 9, attention, q, k, v)


def test_dlpack_bfloat16_keywords_and_several_results_are_taken():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = normal(3, 5)
    assert_matches((Foreign(x.max(1)), x.argmax(1)), rf.max, Foreign(x), dim=1)
    narrow = x.astype(ml_dtypes.bfloat16)
    assert_matches(np.exp(narrow), rf.exp, narrow)
    with pytest.raises(AssertionError, match="wrong dtype: expected bfloat16, but got float32"):
        assert_matches(np.exp(x), rf.exp, narrow)


def test_a_gradient_is_a_function_too():
    def gradient(x, upstream):
        return rf.autograd.grad(x.requires_grad_().tanh(), x, upstream)

    x, upstream = normal(50), normal(50)[::-1]
    assert_matches(upstream * (1 - np.tanh(x) ** 2), gradient, x, upstream)
    with pytest.raises(AssertionError):
        assert_matches(upstream * (1 - np.tanh(x)), gradient, x, upstream)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (np.s_[:, 32:], "dim 0, of length 6: every index\n  along dim 1, of length 37: indices 32"),
        (np.s_[:, 32:], r"to 36 \(the last 5\)\n  they are all 0"),
        (np.s_[2, 1::4], "only index 2\n.*indices 1 to 33 in steps of 4"),
    ],
)
def test_a_failure_shows_the_pattern_of_the_bad_elements(bad, words):
    x = normal(6, 37)
    result = np.exp(x)
    result[bad] = 0
    with pytest.raises(AssertionError, match=words):
        assert_matches(result, rf.exp, x)


def in_tf32(x):
    return (x.view(np.int32) & ~0x1FFF).view(np.float32)


def by_winograd(x, w):
    """F(2, 3)."""
    d0, d1, d2, d3 = (x[0, 0, i : len(x[0, 0]) - 3 + i : 2] for i in range(4))
    g0, g1, g2 = w[0, 0]
    m1, m2 = (d1 + d2) * ((g0 + g1 + g2) / 2), (d2 - d1) * ((g0 - g1 + g2) / 2)
    return np.stack([(d0 - d2) * g0 + m1 + m2, m1 - m2 - (d1 - d3) * g2], 1).reshape(1, 1, -1)


SHORTCUTS = {
    "tf32": (lambda a, b: in_tf32(a) @ in_tf32(b), rf.mm, [normal(8, 16), normal(16, 8)]),
    "narrow_accumulator": (
        lambda x: np.cumsum(x, 0, dtype="float16")[-1],
        lambda x: x.sum(0),
        [normal(1024, 16, dtype="float16")],
    ),
    "flush_to_zero": (lambda x: np.float32([-np.inf, 0]), rf.log, [np.float32([1e-40, 1])]),
    "winograd": (
        by_winograd,
        rf.conv1d,
        [np.float32([[[1e-3, 2e-3, 1e3, 3e-3, 1e-3, 2e-3]]]), np.float32([[[1, 0.3, 0]]])],
    ),
}


@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_a_shortcut_passes_only_under_its_own_profile(shortcut):
    kernel, reference, inputs = SHORTCUTS[shortcut]
    assert_matches(kernel(*inputs), reference, *inputs, profile=Profile(**{shortcut: True}))
    others = Profile(**{name: name != shortcut for name in SHORTCUTS})
    with pytest.raises(AssertionError):
        assert_matches(kernel(*inputs), reference, *inputs, profile=others)


def test_a_reference_that_fails_is_not_the_kernels_fault():
    with pytest.raises(ValueError, match="the reference itself raises IndexError"):
        assert_matches(normal(2), rf.sum, normal(2), dim=3)


USER_TESTS = """
import numpy as np, pytest

@pytest.mark.refflow_cases("softmax", dtypes=["float32"], rules=["plain", "tiny and huge"])
@pytest.mark.parametrize("shifts", [True, False])
def test_softmax(case, shifts):
    x, dim = case.args
    weights = np.exp(x - x.max(dim, keepdims=True) * shifts)
    case.assert_matches(weights / weights.sum(dim, keepdims=True))
"""


def test_the_plugin_gives_a_test_an_ops_cases(tmp_path):
    (tmp_path / "test_kernel.py").write_text(USER_TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "refflow.pytest_plugin", "-rA", "--tb=no"]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.split("\n")
    failed = [line for line in lines if line.startswith("FAILED")]
    assert failed and all("tiny and huge" in line and "False" in line for line in failed)
    assert sum(line.startswith("PASSED") for line in lines) > len(failed)
