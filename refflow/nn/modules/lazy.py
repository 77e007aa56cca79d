"""Lazy layers, which infer their sizes from their first input or from a `state_dict`."""

from __future__ import annotations

from typing import Any, ClassVar

from refflow.core.tensor import Tensor
from refflow.nn.modules.module import Module
from refflow.nn.modules.state import _WrappedHook
from refflow.nn.parameter import UninitializedTensorMixin, is_lazy


class LazyModuleMixin:
    """List this mixin before a `Module` base class, and define `initialize_parameters`.

    The first call passes its arguments to that method, and then changes the module's class to
    `cls_to_become`.
    """

    cls_to_become: ClassVar[type[Module] | None] = None

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Bound methods would create reference cycles.
        self._load_hook = self.register_load_state_dict_pre_hook(type(self)._lazy_load_hook)
        infer = _WrappedHook(type(self)._infer_parameters, self)
        self._initialize_hook = self.register_forward_pre_hook(infer, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define initialize_parameters")

    def has_uninitialized_params(self: Any) -> bool:
        return any(map(is_lazy, (*self._parameters.values(), *self._buffers.values())))

    # Pickles refer to these hooks by name: PyTorch's to the methods, and 0.1.0's to the functions.

    def _lazy_load_hook(self: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _take_saved_shapes(self, state, prefix)

    def _infer_parameters(self, module: Any, args: Any, kwargs: Any = None) -> None:
        _initialize(module, args, kwargs or {})


def materialize(*wanted: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """Allocates each tensor with the given shape, if it is still a placeholder."""
    for tensor, shape in wanted:
        if isinstance(tensor, UninitializedTensorMixin):
            tensor.materialize(shape)


def _take_saved_shapes(module: Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name, tensor in module._own_state():
        saved = state.get(prefix + name)
        if isinstance(saved, Tensor) and not is_lazy(saved):
            materialize((tensor, saved.shape))


def _initialize(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    module.initialize_parameters(*args, **kwargs)
    if module.has_uninitialized_params():
        raise RuntimeError(f"{module._get_name()} left some of its tensors uninitialized")
    for handle in ("_load_hook", "_initialize_hook"):
        vars(module).pop(handle).remove()
    if module.cls_to_become is not None:
        module.__class__ = module.cls_to_become
