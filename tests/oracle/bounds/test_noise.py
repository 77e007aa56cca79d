"""The noise model on 16-bit kernels, ties, chunks, and checks that cannot fail."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import refflow
from refflow import oracle
from refflow.oracle import InconclusiveError, Profile, assert_matches
from refflow.oracle.bounds import chunks

sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))
import judges


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def halves(*shape):
    return torch.randn(shape).bfloat16()


QUICK = [
    "split decoding*",
    "quantization to int8*",
    "delta rule*",
    "router*",
    "long conv*",
    "group n*",
]
# These faults are smaller than the error of a serial sum in float32, or than a truncating cast.
UNSEEN = {
    ("product of float8 with row scales, bfloat16", "14-bit accumulator"),
    ("distillation loss, bfloat16", "reversed"),
    ("distillation loss, bfloat16", "adds an epsilon"),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[] if any(judges.fnmatch(name, x) for x in QUICK) else pytest.mark.thorough
        )
        for name in judges.GROUPS
    ],
)
def test_right_kernels_pass_and_wrong_ones_fail_at_real_sizes(name):
    for how, is_right, words, passes in judges.verdicts(judges.GROUPS[name]()):
        assert passes["the oracle"] == is_right or (name, how) in UNSEEN, f"{how}: {words}"


REFERENCES = {
    "matmul": (torch.matmul, [(32, 512), (512, 32)]),
    "norm": (lambda x, weight: F.rms_norm(x, (512,), weight), [(8, 512), (512,)]),
    "attention": (F.scaled_dot_product_attention, [(1, 200, 32)] * 3),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_an_error_of_scale_of_one_percent_is_caught_and_a_truncating_cast_is_not(name):
    reference, shapes = REFERENCES[name]
    inputs = [halves(*shape) for shape in shapes]
    exact, expected = reference(*(x.float() for x in inputs)), oracle.prepare(reference, *inputs)
    assert 0.1 < expected.assert_matches(exact.bfloat16()) < 0.6
    expected.assert_matches((exact.view(torch.int32) & -65536).view(torch.float32).bfloat16())
    for scale, side in ((1.01, "large"), (0.99, "small")):
        with pytest.raises(AssertionError, match=f"% too {side}"):
            expected.assert_matches((exact * scale).bfloat16())


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (np.s_[70], "only index 70"),
        (np.s_[:, 9], "only index 9"),
        (np.s_[16:32, 48:64], "48 to 63"),
    ],
)
def test_a_small_error_in_one_row_column_or_tile_is_located(part, words):
    a, b = halves(256, 64), halves(64, 256)
    result = a.float() @ b.float()
    result[part] *= 1.015
    with pytest.raises(AssertionError, match=words):
        assert_matches(result.bfloat16(), torch.matmul, a, b)


def test_a_fault_in_the_small_elements_is_not_hidden_by_the_large_ones():
    def kernel(x):
        p = x.float().softmax(1)
        return p.where(p > 1e-4, p * 0.9).bfloat16()

    x = halves(8, 4096) * 3
    with pytest.raises(AssertionError, match=r"elements of one size are on average .*% too small"):
        assert_matches(kernel(x), lambda x: x.softmax(1), x)


def test_tables_may_be_rounded_to_16_bits_but_angles_may_not():
    def rotate(x, round_angle=lambda x: x, round_table=lambda x: x):
        angle = round_angle(torch.arange(2000.0, 2064)[:, None] * 0.7 ** torch.arange(16.0))
        (a, b), cos, sin = x.float().chunk(2, 1), round_table(angle.cos()), round_table(angle.sin())
        return torch.cat([a * cos - b * sin, b * cos + a * sin], 1).to(x.dtype)

    x = halves(64, 32)
    assert_matches(rotate(x, round_table=torch.Tensor.bfloat16), rotate, x)
    with pytest.raises(AssertionError):
        assert_matches(rotate(x, round_angle=lambda x: x.half().float()), rotate, x)


def test_exact_arithmetic_on_positions_gets_no_noise():
    def upsample(x):
        return F.interpolate(x, scale_factor=2.0, mode="bilinear")

    x = halves(1, 2, 8, 8)
    assert assert_matches(upsample(x), upsample, x) < 1


def test_ties_are_free_unless_the_sort_is_stable():
    x = torch.tensor([[1.0, 3, 0, 3, 3]])
    assert_matches(torch.tensor([[4, 1]]), lambda x: x.topk(2).indices, x)
    assert_matches(torch.tensor([[0, 4, 1, 3]]), lambda x: x.topk(4, sorted=False).indices, x)
    assert_matches(torch.tensor([[2, 0, 4, 1, 3]]), torch.argsort, x)
    for wrong in ([[2, 1]], [[1, 1]], [[1, 5]]):
        with pytest.raises(AssertionError):
            assert_matches(torch.tensor(wrong), lambda x: x.topk(2).indices, x)
    with pytest.raises(AssertionError):
        assert_matches(torch.tensor([[2, 0, 4, 1, 3]]), torch.argsort, x, stable=True)


def test_bounds_that_would_accept_zeros_are_inconclusive():
    x = np.float32([1e8, 1, -1e8, 0.5])
    with pytest.raises(InconclusiveError, match="would also accept zeros"):
        assert_matches(np.float32(1.5), refflow.sum, x)
    assert assert_matches(np.zeros(2, "float32"), refflow.relu, -np.abs(x[:2])) == 0


def test_a_suspect_sum_is_inconclusive_unless_it_is_settled_or_declared():
    def serial(x):
        return np.cumsum(x, dtype="float32")[-1]

    x = np.full(65536, 0.1, "float32")
    with pytest.raises(InconclusiveError, match="same way"):
        assert_matches(serial(x), refflow.sum, x)
    assert_matches(serial(x), refflow.sum, x, profile=Profile(any_order=True))
    report = oracle.check_kernel(serial, refflow.sum, x, fixed=[65536], strides=False)
    assert "the example" in report.passed


def test_a_shadow_that_saw_no_kernel_is_inconclusive():
    with pytest.raises(InconclusiveError), refflow.set_backend("reference"), oracle.shadow():
        refflow.ones(3).exp()


@pytest.mark.parametrize("depends_on_the_head", [False, True])
def test_a_large_call_is_divided_only_where_that_changes_nothing(monkeypatch, depends_on_the_head):
    def reference(q, k, v):
        scores = q.float() @ k.float().repeat_interleave(len(q) // len(k), 0).mT / 4
        scores = scores * (1 + torch.arange(len(q))[:, None, None] // 3 * depends_on_the_head)
        weights = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf).softmax(-1)
        return (weights @ v.float().repeat_interleave(len(q) // len(v), 0)).to(q.dtype)

    monkeypatch.setattr(chunks, "LARGEST_STEP", 100 * 100)
    inputs = halves(4, 100, 16), halves(2, 100, 16), halves(2, 100, 16)
    expected, result = oracle.prepare(reference, *inputs), reference(*inputs)
    assert len(expected._chunks) == (1 if depends_on_the_head else 4)
    expected.assert_matches(result)
    result[2, 90, 5] += 1
    with pytest.raises(AssertionError, match=r"result\[2, 90, 5\]"):
        expected.assert_matches(result)


@pytest.mark.parametrize("takes_the_floor", [False, True])
def test_one_block_scale_that_is_twice_too_large_is_caught(takes_the_floor):
    def quantize(x):
        blocks = x.float().view(len(x), -1, 32)
        top = blocks.abs().amax(-1, keepdim=True)
        scale = 2 ** (top.log2().floor() - 8) if takes_the_floor else top / 256
        scale = scale.to(torch.float8_e8m0fnu)
        return (blocks / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    x = halves(64, 256)
    expected, (values, scales) = oracle.prepare(quantize, x), quantize(x)
    expected.assert_matches((values, scales))
    scales.view(torch.uint8)[5, 3] += 1
    with pytest.raises(AssertionError, match=r"wrong value.*result\[1\]"):
        expected.assert_matches((values, scales))
