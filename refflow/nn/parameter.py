"""The tensors that a module registers: parameters, buffers, and their lazy placeholders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, Self

from refflow.core.dispatch import function_modes
from refflow.core.dispatch.op import OPS
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.base import new_uninitialised
from refflow.core.tensor.devices import Device
from refflow.ops.creation.factories import empty

_CONVERSIONS = {
    OPS[f"Tensor.{name}"] for name in ("to", "cpu", "cuda", "type", "copy_", *dtypes.BY_METHOD)
}
_QUERIES = {OPS["is_floating_point"], OPS["is_complex"], OPS["get_device"]}


def _given(data: Tensor | None, caller: str) -> Tensor:
    if data is not None and not isinstance(data, Tensor):
        raise TypeError(f"{caller}(): data must be a tensor, not {type(data).__name__}")
    return Tensor() if data is None else data


class Parameter(Tensor):
    """A leaf that shares the memory of `data`. A module registers it when it is assigned to one."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        parameter = _given(data, "Parameter")._alias_as(cls)
        parameter.requires_grad = requires_grad
        return parameter

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing. The work is done in `__new__`, which is what subclasses override."""

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class _MarkedAsBuffer(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        is_marked = (
            cls is Buffer and isinstance(instance, Tensor) and "_is_buffer" in vars(instance)
        )
        return is_marked or super().__instancecheck__(instance)


class Buffer(Tensor, metaclass=_MarkedAsBuffer):
    """A plain tensor that a module registers as a buffer when it is assigned to one."""

    persistent: bool

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        data = _given(data, "Buffer")
        buffer = data.detach().requires_grad_(data.requires_grad)
        vars(buffer).update(persistent=persistent, _is_buffer=True)
        return buffer


class UninitializedTensorMixin(Tensor):
    """A placeholder with a dtype and a device, which `materialize` turns into a real tensor."""

    cls_to_become: ClassVar[type[Tensor]]

    def materialize(
        self, shape: Sequence[int], device: Device | None = None, dtype: dtypes.dtype | None = None
    ) -> None:
        """Allocates the tensor. It stays the same object, so optimizers that hold it
        keep working.
        """
        device = self.device if device is None else device
        self.data = empty(shape, device=device, dtype=dtype or self.dtype)
        object.__setattr__(self, "__class__", self.cls_to_become)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Allows casts and moves only. Any other op would silently compute with an empty tensor."""
        if getattr(func, "op", None) not in _CONVERSIONS | _QUERIES:
            cls._refuse_use()
        return function_modes.disabled(cls, func, types, args, kwargs)

    @classmethod
    def _refuse_use(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"an {cls.__name__} has no size or values yet; run its module once, or load "
            "a state_dict into it"
        )

    numel = nelement = dim = ndimension = __len__ = item = tolist = numpy = _refuse_use

    def _refuse(self) -> NoReturn:
        raise RuntimeError(
            f"an {type(self).__name__} has no shape or memory yet; run its module once, or load "
            "a state_dict into it"
        )

    @property
    def shape(self) -> NoReturn:
        self._refuse()

    def share_memory_(self) -> NoReturn:
        self._refuse()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        persistent = () if isinstance(self, Parameter) else (vars(self)["persistent"],)
        return type(self), (self.requires_grad, self.device, self.dtype, *persistent)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        kind, arguments = self.__reduce_ex__(None)
        copied: Tensor = memo.setdefault(id(self), kind(*arguments))
        return copied


class UninitializedParameter(UninitializedTensorMixin, Parameter):
    cls_to_become = Parameter

    def __new__(
        cls,
        requires_grad: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> Self:
        return super().__new__(cls, empty(0, device=device, dtype=dtype), requires_grad)


class UninitializedBuffer(UninitializedTensorMixin):
    cls_to_become = Tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return new_uninitialised(cls)

    def __init__(
        self,
        requires_grad: bool = False,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
        persistent: bool = True,
    ) -> None:
        self._become(empty(0, device=device, dtype=dtype))
        self.requires_grad = requires_grad
        vars(self).update(persistent=persistent, _is_buffer=True)


def is_lazy(param: Any) -> bool:
    """Whether the tensor is a placeholder that has no shape yet."""
    return isinstance(param, UninitializedTensorMixin)


def unset_parameter(
    shape: int | Sequence[int],
    device: Device | None,
    dtype: dtypes.dtype | None,
    wanted: bool = True,
) -> Parameter | None:
    """Returns an uninitialised parameter for `reset_parameters` to fill, or None if not
    `wanted`.
    """
    return Parameter(empty(shape, device=device, dtype=dtype)) if wanted else None


def factory_kwargs(kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Merges `device`, `dtype` and `memory_format` with a nested `factory_kwargs` dictionary."""
    direct = dict(kwargs or {})
    nested = direct.pop("factory_kwargs", {})
    if unknown := direct.keys() - {"device", "dtype", "memory_format"}:
        raise TypeError(f"factory_kwargs(): unknown arguments {sorted(unknown)}")
    if twice := direct.keys() & nested.keys():
        raise TypeError(f"factory_kwargs(): {sorted(twice)} given both directly and nested")
    return {**nested, **direct}
