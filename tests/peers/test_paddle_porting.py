"""Paddle's own signatures and kernels, under `refflow map` and `--cases`."""

import os
import sys
from pathlib import Path

import pytest

from refflow.oracle.porting import tables
from refflow.oracle.porting.lists import check_list
from refflow.oracle.targets.paddle import adapter

CALLS = """
paddle.tanh(Tensor([3, 0, 5],"float64"), )
paddle.Tensor.__mul__(Tensor([],"bfloat16"), 2.5, )
paddle.Tensor.argsort(Tensor([6, 70],"int64"), axis=1, descending=True, )
paddle.Tensor.expand(Tensor([1, 9],"float32"), list[4,9,], )
paddle.Tensor.expand(Tensor([1, 9],"float32"), tuple(4,-1,), )
paddle.Tensor.astype(Tensor([7],"int32"), Dtype(float16), )
paddle.nn.functional.avg_pool2d(Tensor([1, 2, 6, 6],"float32"), 3, 2, 1, )
paddle.nn.functional.gelu(Tensor([4, 6],"float64"), True, None, )
paddle.nn.functional.cross_entropy(Tensor([4, 6],"float32"), Tensor([4],"int64"), )
paddle.linalg.svdvals(Tensor([4, 6],"float32"), )
paddle.zeros(list[2,3,], "int32", )
paddle.amax(Tensor([4, 0],"float32"), axis=1, )
""".strip()


@pytest.fixture(scope="module")
def python():
    if named := os.environ.get("REFFLOW_PEERS_PYTHON"):
        return named
    pytest.importorskip("paddle")
    return sys.executable


def test_every_listed_call_is_judged_and_only_the_faulty_one_is_blamed(python, tmp_path):
    (tmp_path / "list.txt").write_text(CALLS)
    report = check_list("paddle", tmp_path / "list.txt", python=python)
    assert (report.bad_lines, report.unsupported) == ({}, {})
    assert [(each.op, each.rules) for each in report.findings] == [("amax", ["line 12"])]


def test_paddles_common_calls_all_run_and_agree_with_their_definitions(python):
    report = check_list("paddle", Path(__file__).with_name("paddle_calls.txt"), python=python)
    assert report.listed == len(report.rules) == 100
    crashes = {(each.verdict, each.call.partition("(")[0]) for each in report.findings}
    assert crashes == {("crash", "meshgrid"), ("crash", "unbind")}


def test_every_spelling_is_in_paddle_and_pairs_nothing_with_its_name_parameter(python):
    found = {each.name: each for each in tables.entries("paddle", python=python)}
    spelt = [*adapter.ops, *adapter.others]
    assert len(adapter.ops) >= 250
    assert [name for name in spelt if found[name].likeness == "missing"] == []
    pairs = [(name, row) for name in spelt for row in found[name].rows if row.ours and row.theirs]
    assert [name for name, row in pairs if row.theirs.name == "name"] == []
