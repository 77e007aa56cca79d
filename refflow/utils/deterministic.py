"""`fill_uninitialized_memory`: whether `use_deterministic_algorithms` fills `empty` tensors."""

from __future__ import annotations

import sys
from types import ModuleType

from refflow.core import state


class _Module(ModuleType):
    """A module class with a property, so that assignments to the flag take effect."""

    @property
    def fill_uninitialized_memory(self) -> bool:
        return state.process.determinism.fills_memory

    @fill_uninitialized_memory.setter
    def fill_uninitialized_memory(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"fill_uninitialized_memory must be a bool, not {mode!r}")
        changed = state.process.determinism._replace(fills_memory=mode)
        state.process.determinism = changed


sys.modules[__name__].__class__ = _Module
