"""Each mistake of mistakes.txt raises or warns as it does in PyTorch.

A line is Python, and may use the names that `names_for` gives.
"""

import importlib
import warnings
from pathlib import Path

import pytest

LINES = Path(__file__).with_name("mistakes.txt").read_text().splitlines()
MODULES = {
    "nn": "nn",
    "F": "nn.functional",
    "U": "nn.utils",
    "prune": "nn.utils.prune",
    "O": "optim",
    "S": "optim.lr_scheduler",
    "L": "utils.data",
    "D": "distributions",
}


def names_for(framework):
    torch = importlib.import_module(framework)
    names = {name: importlib.import_module(f"{framework}.{path}") for name, path in MODULES.items()}

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

        def __len__(self):
            return 1

    layer = torch.nn.Linear(2, 2)
    return names | {
        "torch": torch,
        "checkpoint": importlib.import_module(f"{framework}.utils.checkpoint").checkpoint,
        "r": torch.rand,
        "i": lambda *shape: torch.zeros(shape, dtype=torch.int64),
        "p": lambda: torch.nn.Parameter(torch.ones(1)),
        "u": torch.nn.UninitializedParameter(),
        "m": layer,
        "o": torch.optim.SGD(layer.parameters()),
        "Stream": Stream,
    }


def outcome(framework, line):
    """The built-in class of the exception or else of the warning, and its message."""
    names = names_for(framework)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            exec(line, names)
        except Exception as error:
            built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            return built_in, str(error)
    return (caught[0].category, str(caught[0].message)) if caught else (None, "")


@pytest.fixture(autouse=True)
def repeated_warnings():
    torch = importlib.import_module("torch")
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)


def test_a_warning_points_to_the_callers_line():
    names = names_for("refflow")
    with pytest.warns(UserWarning, match=r"\(47,\) is not the input size \(47, 1\)") as caught:
        names["nn"].MSELoss()(names["r"](47, 1), names["r"](47))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("line", [line for line in LINES if line and not line.startswith("#")])
def test_a_mistake_is_reported_as_in_pytorch(line):
    (expected, theirs), (found, ours) = outcome("torch", line), outcome("refflow", line)
    assert expected, "PyTorch does not object to this"
    assert found and issubclass(found, expected), f"{expected}: {theirs}\n{found}: {ours}"
