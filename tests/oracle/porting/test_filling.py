import numpy as np
import pytest

from refflow.oracle.porting.filling import filled
from refflow.oracle.porting.syntax import Shaped

F = "nn.functional."


def floats(*shape):
    return Shaped(shape, "float32")


def ints(*shape):
    return Shaped(shape, "int64")


def fill(op, **arguments):
    return filled(op, arguments, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("op", "arguments", "name", "end"),
    [
        ("index_select", {"input": floats(9, 3), "dim": -1, "index": ints(200)}, "index", 3),
        (F + "embedding", {"input": ints(200), "weight": floats(4, 9)}, "input", 4),
        (F + "cross_entropy", {"input": floats(200, 5), "target": ints(200)}, "target", 5),
        ("Tensor.__getitem__", {"self": floats(6, 9), "key": ints(200)}, "key", 6),
    ],
)
def test_indices_cover_their_dim_and_stay_within_it(op, arguments, name, end):
    assert set(fill(op, **arguments)[name].values) == set(range(end))


def test_an_index_after_a_mask_and_dots_belongs_to_the_last_dim():
    key = (Shaped((7, 8), "bool"), None, ..., ints(50))
    assert set(fill("Tensor.__getitem__", self=floats(7, 8, 9, 2), key=key)["key"][3].values) == {
        0,
        1,
    }


def test_a_scatter_writes_no_place_twice():
    index = fill("scatter", input=floats(3, 9), dim=1, index=ints(3, 6), src=floats(3, 6))["index"]
    assert [len(set(row)) for row in index.values] == [6, 6, 6]


def test_floats_lie_in_the_domain():
    assert fill("log", input=floats(99))["input"].values.min() > 0
    assert np.abs(fill("atanh", input=floats(99))["input"].values).max() < 1
    assert np.linalg.eigvalsh(fill("linalg.cholesky", input=floats(9, 9))["input"].values).min() > 0
