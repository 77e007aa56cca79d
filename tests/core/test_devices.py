import pytest
from twins import as_in_torch

import refflow


@pytest.mark.parametrize("name", ["mps", "xpu:1"])
@as_in_torch
def test_other_accelerators_can_be_named(f, name):
    return f.device(name), f.device(name).index, f.ones(1).device == f.device(name)


@pytest.mark.parametrize(
    "use",
    [
        lambda where: refflow.ones(1, device=where),
        lambda where: refflow.tensor([1], device=where),
        lambda where: refflow.ones(1).to(where),
        lambda where: refflow.ones_like(refflow.ones(1), device=where),
        lambda where: refflow.ones(1).new_zeros(1, device=where),
        lambda where: refflow.rand(1, device=where),
        lambda where: refflow.nn.Linear(1, 1).to_empty(device=where),
        refflow.Generator,
        refflow.set_default_device,
    ],
)
def test_nothing_can_be_put_on_them(use):
    with pytest.raises(RuntimeError, match="refflow lacks the device 'mps'"):
        use(refflow.device("mps"))
