import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import refflow
from refflow.cli import app


def explain(*arguments):
    return CliRunner().invoke(app, ["explain", *arguments])


def test_a_primitive_is_shown_with_its_edges_source_gradient_and_kernels():
    text = explain("sum").output
    assert "sum(input: Tensor, dim: Ints | None = None" in text
    assert re.search(r"int32.*bool → int64", text)
    assert "sum(float32[2, 0], 1) → float32[2] of 0.0" in text
    assert "def _sum_gradient(" in text and "return x.sum(dims)" in text
    assert "sum (sum): reference, fast, cuda" in text


def test_each_place_is_where_its_source_stands():
    shown = re.findall(r"^(refflow/\S+):(\d+)\n  (.*)", explain("erfinv").output, re.MULTILINE)
    assert len(shown) == 2
    for path, number, first in shown:
        lines = (Path(refflow.__file__).parents[1] / path).read_text(encoding="utf-8").splitlines()
        assert lines[int(number) - 1] == first


def test_a_composite_lists_the_primitives_that_it_comes_down_to():
    text = explain("sort").output
    assert "argsort (exact)" in text and "gather_along (exact)" in text
    assert "complex64 | complex128 → " in text


def test_cuda_source_needs_no_gpu():
    text = explain("erfinv", "--cuda").output
    assert "#define FORMULA erfinv(x)" in text and "__global__" in text
    assert "There is no kernel" in explain("linalg.eig", "--cuda").output
    assert "refflow._cuda.kernels.linalg.cusolver" in explain("linalg.qr", "--cuda").output
    assert "refflow._cuda.kernels.linalg.inverse" in explain("inv", "--cuda").output


@pytest.mark.parametrize(
    "name, op",
    [
        ("F.relu", "nn.functional.relu"),
        ("add_", "add"),
        ("view", "Tensor.view"),
        ("zeros", "zeros"),
    ],
)
def test_any_spelling_finds_its_op(name, op):
    assert explain(name).output.startswith(f"{op}(")


def test_an_unknown_name_suggests_near_ones():
    result = explain("sofmax")
    assert result.exit_code == 2 and "softmax" in result.output


def test_the_batching_and_forward_rules_are_shown():
    text = explain("sum").output
    assert "vmap: one call with its dims shifted" in text
    assert "forward mode: the primitive itself on the tangents" in text
