"""The recurrent layers and `linalg.inv`, within the oracle's bounds."""

import numpy as np
import pytest

import refflow
from refflow import oracle

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(
    ("ops", "dtype", "kernels"),
    [
        (["lstm"], "float32", {"lstm_scan", "lstm_scan_backward"}),
        (["gru"], "float32", {"gru_scan", "gru_scan_backward"}),
        (["rnn_tanh", "rnn_relu"], "float32", {"rnn_scan", "rnn_scan_backward"}),
        (["linalg.inv_ex"], "float32", {"inv", "zero_pivot"}),
    ],
    ids=["lstm", "gru", "rnn", "inv"],
)
def test_kernels_are_right_on_the_oracles_cases(ops, dtype, kernels):
    def keep(case):
        return case.form == case.op and set(case.dtypes) == {dtype} and "large" not in case.rule

    refflow.cuda.set_strict(False)  # the ops around the kernels are not in question here
    report = oracle.check("cuda", ops, in_process=True, keep=keep)
    assert not report.findings, "\n".join(map(str, report.findings))
    assert kernels <= report.kernels.keys()


def test_a_16_bit_layer_carries_its_state_in_float32():
    def layer(x, h, *parameters):
        return refflow.gru(x, h, parameters, False, 1, 0.0, False, False, False)

    random, shapes = np.random.default_rng(0), [(6, 9, 5), (1, 9, 35), (105, 5), (105, 35)]
    inputs = [refflow.tensor(random.normal(size=shape) / 6).bfloat16() for shape in shapes]
    found = layer(*(each.cuda() for each in inputs))
    oracle.assert_matches(tuple(each.cpu() for each in found), layer, *inputs)


@pytest.mark.parametrize("shape", [(3, 2, 33, 33), (70, 70), (40, 3, 3)], ids=str)
def test_inverse_is_right_with_one_warp_or_several(shape):
    a = refflow.tensor(np.random.default_rng(0).normal(size=shape), dtype=refflow.float32)
    oracle.assert_matches(refflow.linalg.inv(a.cuda()).cpu(), refflow.linalg.inv, a)


def test_a_singular_matrix_raises_at_once_and_is_named():
    a = refflow.tensor([[[1.0, 2], [3, 4]], [[1, 2], [2, 4]]], device="cuda")
    assert refflow.linalg.inv_ex(a).info.tolist() == [0, 2]
    with pytest.raises(refflow.linalg.LinAlgError, match=r"matrix \(1,\) .* pivot 2"):
        refflow.linalg.inv(a)
