"""What the oracle's cases cannot ask of PyTorch, which leaves it undefined."""

import pytest

import refflow
from refflow.nn.functional import grouped_mm


def ends(*values):
    return refflow.tensor(values, dtype=refflow.int32)


def test_rows_beyond_the_last_group_are_zero_and_get_no_gradient():
    a, b = refflow.ones(3, 2, requires_grad=True), refflow.arange(4.0).view(2, 2, 1)
    product = grouped_mm(a, b, offs=ends(1, 2))
    product.sum().backward()
    assert product.tolist() == [[1], [5], [0]]
    assert a.grad.tolist() == [[0, 1], [2, 3], [0, 0]]


def test_elements_outside_the_offsets_count_for_nothing():
    x = refflow.tensor([refflow.nan, 2, 3, refflow.inf], requires_grad=True)
    product = refflow.segment_reduce(x, "prod", offsets=ends(1, 3))
    product.backward()
    assert product.tolist() == [6] and x.grad.tolist() == [0, 3, 2, 0]


@pytest.mark.parametrize("bounds", [(2, 1), (-1, 2), (0, 5)])
def test_bounds_that_descend_or_leave_the_tensor_are_refused(bounds):
    x = refflow.ones(4, 4)
    with pytest.raises(RuntimeError, match="offsets must mark ascending places from 0 to 4"):
        refflow.segment_reduce(x, "sum", offsets=ends(*bounds))
    with pytest.raises(RuntimeError, match="offs must mark ascending places from 0 to 4"):
        grouped_mm(x, x, offs=ends(*bounds))
