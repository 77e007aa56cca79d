"""Reads the weights of a TorchScript archive, whose code says which attributes are parameters."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from refflow.core.tensor import Tensor
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter
from refflow.serialization.source import CheckpointError


class ScriptedWeights(Module):
    """The parameters, buffers and submodules of a TorchScript module, without its code."""

    original_name: str

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"refflow cannot run the TorchScript code of {self.original_name}; build the model "
            "in Python, and load this module's state_dict() into it"
        )

    def _get_name(self) -> str:
        return self.original_name


class _Declared(ScriptedWeights):
    """A class in the archive's code. Each instance becomes a `ScriptedWeights` with its state."""

    listed: ClassVar[dict[str, list[str]]]

    def __setstate__(self, state: Any) -> None:
        name, listed = type(self).__name__, self.listed
        if not isinstance(state, dict):
            raise CheckpointError(f"only TorchScript can run the __setstate__ of its class {name}")
        object.__setattr__(self, "__class__", ScriptedWeights)
        Module.__init__(self)
        self.original_name = name
        for key, value in state.items():
            table = self._modules if isinstance(value, Module) else vars(self)
            if isinstance(value, Tensor) and key in listed.get("parameters", ()):
                # Change its class in place, so that tied weights stay tied.
                object.__setattr__(value, "__class__", Parameter)
                table = self._parameters
            elif isinstance(value, Tensor) and key in listed.get("buffers", [key]):
                # Older archives list no buffers, and then every other tensor is one.
                table = self._buffers
            table[key] = value


def find_class(read_code: Callable[[str], str], module: str, name: str) -> Any:
    """Resolves a name in an archive's pickle. It returns None if TorchScript does not define it."""
    if module == "torch.jit._pickle":  # These functions only tag a list or a dict with its type.
        return lambda container, *tag: container
    if module.partition(".")[0] != "__torch__":
        return None
    if module.startswith("__torch__.torch.classes."):
        raise CheckpointError(f"it uses the C++ class {module}.{name}, which refflow lacks")
    code = read_code(f"code/{module.replace('.', '/')}.py")
    body = re.search(rf"^class {re.escape(name)}\b.*\n((?: .*\n)*)", code, re.MULTILINE)
    lists = re.findall(r"^ +__(parameters|buffers)__ = (.*)", body[1] if body else "", re.MULTILINE)
    listed = {kind: re.findall('"(.*?)"', names) for kind, names in lists}
    return type(name, (_Declared,), {"listed": listed})
