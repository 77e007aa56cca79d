"""A module's state as a flat dictionary, and back."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from refflow.autograd import no_grad
from refflow.core.tensor import Tensor
from refflow.nn.modules.tree import Tree
from refflow.nn.parameter import Parameter


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


class Stateful(Tree):
    _optional_state: tuple[str, ...] = ()  # names that a checkpoint may lack

    def _own_state(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in (*self._parameters.items(), *self._buffers.items()):
            if tensor is not None and name not in self._non_persistent_buffers_set:
                yield name, tensor

    def state_dict(
        self,
        *,
        destination: dict[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
    ) -> dict[str, Any]:
        """Every parameter and persistent buffer by its dotted name, detached but not copied."""
        state = OrderedDict() if destination is None else destination
        for name, tensor in self._own_state():
            state[prefix + name] = tensor if keep_vars else tensor.detach()
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copies the given tensors into this module's, or with `assign` takes them as they are.

        If any does not fit, or with `strict` if the keys differ, it raises and changes nothing.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a mapping, not {type(state_dict).__name__}")
        slots = {
            f"{path}.{name}" if path else name: (owner, name, tensor)
            for path, owner in self.named_modules(remove_duplicate=False)
            for name, tensor in owner._own_state()
        }
        absent = {key: slot for key, slot in slots.items() if key not in state_dict}
        keys = IncompatibleKeys(
            [key for key, (owner, name, _) in absent.items() if name not in owner._optional_state],
            [key for key in state_dict if key not in slots],
        )
        loaded = {key: slot for key, slot in slots.items() if key in state_dict}
        problems = [_misfit(key, state_dict[key], old, assign) for key, (*_, old) in loaded.items()]
        for label, names in zip(("Missing", "Unexpected"), keys, strict=True):
            if strict and names:
                problems.append(f"{label} key(s) in state_dict: {', '.join(map(repr, names))}")
        if any(problems):
            listed = "".join(f"\n\t{problem}" for problem in problems if problem)
            raise RuntimeError(f"cannot load the state_dict into {type(self).__name__}:{listed}")
        with no_grad():
            for key, (owner, name, old) in loaded.items():
                new = state_dict[key].view(old.shape) if not old.ndim else state_dict[key]
                if not assign:
                    old.copy_(new)
                else:
                    is_trained = isinstance(old, Parameter)
                    setattr(owner, name, Parameter(new, old.requires_grad) if is_trained else new)
        return keys


def _misfit(key: str, new: Any, old: Tensor, assign: bool) -> str | None:
    if not isinstance(new, Tensor):
        return f"{key} is {type(new).__name__}, not a tensor"
    if new.shape != old.shape and (old.ndim or new.shape != (1,)):
        return f"size mismatch for {key}: got {tuple(new.shape)}, expected {tuple(old.shape)}"
    if new.is_meta and not old.is_meta and not assign:
        return f"{key} is on the meta device and has no values"
    if assign and old.requires_grad and not new.dtype.is_inexact:
        return f"{key} is {new.dtype.name}, which cannot require grad"
    return None
