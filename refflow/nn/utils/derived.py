"""An attribute that a forward pre-hook computes from other tensors before each call."""

from __future__ import annotations

from typing import Any, ClassVar

from refflow.core.tensor import Tensor
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter, is_lazy


class DerivedAttribute:
    """Subclasses define `compute_weight`, and list the `_suffixes` of the source tensors."""

    name: str
    _suffixes: ClassVar[tuple[str, ...]]
    _label: ClassVar[str]

    def compute_weight(self, module: Module) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))

    @classmethod
    def _key(cls, module: Module, name: str) -> int | None:
        hooks = module._forward_pre_hooks.items()
        return next((key for key, x in hooks if isinstance(x, cls) and x.name == name), None)

    def _take(self, module: Module) -> Any:
        """Removes the parameter from the module and returns it. This hook replaces it."""
        if self._key(module, self.name) is not None:
            raise RuntimeError(f"{self._label} is already applied to {self.name!r}")
        if is_lazy(weight := module.get_parameter(self.name)):
            raise ValueError(f"{self._label} needs {self.name!r} initialized; run the module first")
        del module._parameters[self.name]
        module.register_forward_pre_hook(self)
        return weight

    @classmethod
    def _remove_from(cls, module: Module, name: str) -> Any:
        """Makes the current value a parameter again, and returns the hook."""
        if (key := cls._key(module, name)) is None:
            raise ValueError(f"{cls._label} is not applied to {name!r} of {module._get_name()}")
        hook = module._forward_pre_hooks.pop(key)
        weight = hook.compute_weight(module).detach()
        for suffix in ("", *cls._suffixes):
            delattr(module, name + suffix)
        module.register_parameter(name, Parameter(weight))
        return hook
