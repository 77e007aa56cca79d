import io

import pytest
import torch
from twins import describe

import refflow

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.body = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Linear(2, 2))
        self.body[2].weight = self.body[0].weight
        self.body[2].bias.requires_grad_(False)
        self.register_buffer("shift", torch.ones(1))
        self.plain, self.sizes, self.named = torch.ones(1), [1, 2], {"a": 1.0}

    def forward(self, x):
        return self.body(x) + self.shift + self.plain + self.sizes[0] + self.named["a"]


def archive(convert):
    torch.jit.save(module := convert(Model().eval()), file := io.BytesIO())
    return module, io.BytesIO(file.getvalue())


@pytest.mark.parametrize(
    "convert", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(1, 2))]
)
def test_an_archive_gives_its_weights_and_refuses_to_run(convert):
    module, file = archive(convert)
    loaded = refflow.load(file, weights_only=False)
    assert list(loaded.state_dict()) == list(module.state_dict())
    for members in (lambda x: x.state_dict(), lambda x: dict(x.named_parameters())):
        ours, theirs = describe(refflow, members(loaded)), describe(torch, members(module))
        assert repr(ours) == repr(theirs)
    assert not loaded.training
    with pytest.raises(NotImplementedError, match="TorchScript code of Model"):
        loaded(refflow.ones(1, 2))
    refflow.save(loaded, again := io.BytesIO())
    again.seek(0)
    assert repr(refflow.load(again, weights_only=False)) == repr(loaded)


def test_an_archive_needs_an_explicit_choice():
    with pytest.raises(RuntimeError, match=r"TorchScript.*weights_only=False"):
        refflow.load(archive(torch.jit.script)[1])
