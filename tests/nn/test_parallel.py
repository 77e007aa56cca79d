import pytest
from twins import counting

import refflow
from refflow import nn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(refflow.tensor(2.0))

    def forward(self, batch, *, shift):
        return batch["x"][0] * self.weight + shift


@pytest.mark.parametrize("has_gpu", [False, True])
def test_data_parallel_computes_what_its_module_does(monkeypatch, has_gpu):
    if has_gpu and not refflow.cuda.is_available():
        pytest.skip("needs a GPU, or the stand-in driver of `make test`")
    monkeypatch.setattr(refflow.cuda, "is_available", lambda: has_gpu)
    wrapped = nn.DataParallel(Scaled(), [0])
    found = wrapped({"x": [counting(refflow, 3, dtype="float32")]}, shift=refflow.ones(3))
    found.sum().backward()
    assert (found.tolist(), found.is_cuda) == ([3, 5, 7], has_gpu)
    assert wrapped.module.weight.grad.item() == 6
    assert list(wrapped.state_dict()) == ["module.weight"]
