"""Parametrizations, which compute a module's tensor from other tensors that are trained instead."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from refflow.autograd import no_grad
from refflow.core.tensor import Tensor
from refflow.nn.modules.container import ModuleDict, ModuleList
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter

Model = TypeVar("Model", bound=Module)


class _Cache(threading.local):
    values: dict[tuple[Module, str], Tensor] | None = None


_cache = _Cache()


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Inside the block, this thread computes each parametrized tensor only once."""
    outer = _cache.values
    _cache.values = {} if outer is None else outer
    try:
        yield
    finally:
        _cache.values = outer


def _check_alike(found: Any, wanted: Tensor, what: str) -> None:
    if not isinstance(found, Tensor):
        raise ValueError(f"{what} must return a tensor, not {type(found).__name__}")
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        raise ValueError(
            f"{what} must keep {wanted.dtype} and shape {tuple(wanted.shape)}, but gave "
            f"{found.dtype} and {tuple(found.shape)}; unsafe=True allows that"
        )


def _inverted_if_possible(module: Module, value: Any) -> Any:
    if hasattr(module, "right_inverse"):
        with contextlib.suppress(NotImplementedError), no_grad():
            return module.right_inverse(value)
    return value


def _keep(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    """Replaces a tensor's values. It stays the same object, so optimizers keep working."""
    tensor.data = value.detach()


class ParametrizationList(ModuleList):
    """The chain of parametrizations of one tensor, and its inputs `original` or `original0`, ..."""

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ValueError("a ParametrizationList needs at least one module")
        super().__init__(modules)
        before = original.detach()
        source: Any = original
        for module in reversed(list(self)):
            source = _inverted_if_possible(module, source)
        self.unsafe, self.is_tensor = unsafe, isinstance(source, Tensor)
        parts = list(source) if isinstance(source, Sequence) else [source]
        if not all(isinstance(part, Tensor) for part in parts):
            raise ValueError(f"right_inverse must return one tensor or several, not {source!r}")
        self.ntensors = len(parts)
        if self.is_tensor:
            if source.dtype != original.dtype:
                raise ValueError(
                    f"right_inverse must keep {original.dtype}, not give {source.dtype}"
                )
            _overwrite(original, source)
            _keep(self, "original", original)
        else:
            kind = Parameter if isinstance(original, Parameter) else Tensor.requires_grad_
            for name, part in zip(self._source_names(), parts, strict=True):
                _keep(self, name, kind(part.detach(), original.requires_grad))
        try:
            if not unsafe:
                _check_alike(self(), before, "a parametrization")
        except Exception:
            _overwrite(original, before)
            raise

    def _source_names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    def _sources(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._source_names()]

    @no_grad()
    def right_inverse(self, value: Tensor) -> None:
        """Sets the originals so that the result is `value`, or as close as the functions allow."""
        source: Any = value
        for module in reversed(list(self)):
            if not hasattr(module, "right_inverse"):
                raise RuntimeError(f"cannot assign: {type(module).__name__} has no right_inverse")
            source = module.right_inverse(source)
        parts = list(source) if isinstance(source, Sequence) else [source]
        wanted = [x.dtype for x in self._sources()]
        if [getattr(part, "dtype", None) for part in parts] != wanted:
            raise ValueError(f"right_inverse must return tensors of {wanted}, not {source!r}")
        for tensor, part in zip(self._sources(), parts, strict=True):
            _overwrite(tensor, part)

    def forward(self) -> Tensor:
        first, *others = self
        value: Tensor = first(*self._sources())
        for module in others:
            value = module(value)
        return value


def _computed(name: str) -> property:
    def read(module: Module) -> Any:
        compute, values = module.parametrizations[name], _cache.values
        if values is None:
            return compute()
        if (module, name) not in values:
            values[module, name] = compute()
        return values[module, name]

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


def _class_with(plain: type[Module], names: Iterable[str]) -> type[Any]:
    """Returns a subclass in which the named attributes are computed properties."""
    if not (names := list(names)):
        return plain
    members: dict[str, Any] = {name: _computed(name) for name in names}
    members["__reduce_ex__"] = lambda self, _: (_blank, (plain, names), self.__getstate__())
    return type(f"Parametrized{plain.__name__}", (plain,), members)


def _blank(plain: type[Module], names: list[str]) -> Any:
    return object.__new__(_class_with(plain, names))


def _inject_new_class(module: Module) -> None:
    """Does nothing. PyTorch's pickles call it, but `_inject_property` does all the work here."""


def _inject_property(module: Module, tensor_name: str) -> None:
    """Turns a tensor of an unpickled module into a computed property again."""
    kind = type(module)
    plain = kind.__mro__[1] if isinstance(vars(kind).get(tensor_name), property) else kind
    module.__class__ = _class_with(plain, module.parametrizations)
    if restore := getattr(module.parametrizations[tensor_name][0], "_add_hooks", None):
        restore(module, tensor_name)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    table = getattr(module, "parametrizations", None)
    if not isinstance(table, ModuleDict):
        return False
    return len(table) > 0 if tensor_name is None else tensor_name in table


def type_before_parametrizations(module: Module) -> type[Module]:
    return type(module).__mro__[1] if is_parametrized(module) else type(module)


def register_parametrization(
    module: Model, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Model:
    """Makes the module's tensor read as `parametrization(tensor)` from now on.

    If the parametrization has a `right_inverse`, that initialises the original and allows
    assignment to the tensor. Unless `unsafe` is set, it runs once to check that it keeps the dtype
    and shape.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            value = getattr(module, tensor_name)
            _check_alike(result := parametrization(value), value, "a parametrization")
            _check_alike(_inverted_if_possible(parametrization, result), value, "right_inverse")
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
        return module
    if module._table_with(tensor_name) not in ("_parameters", "_buffers"):
        raise ValueError(f"{module._get_name()} has no parameter or buffer {tensor_name!r}")
    functions = ParametrizationList([parametrization], getattr(module, tensor_name), unsafe)
    plain = type_before_parametrizations(module)
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.add_module("parametrizations", ModuleDict())
    module.parametrizations[tensor_name] = functions
    module.__class__ = _class_with(plain, module.parametrizations)
    return module


def remove_parametrizations(
    module: Model, tensor_name: str, leave_parametrized: bool = True
) -> Model:
    """Makes the tensor a plain one again, holding its computed value or else its original one."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{tensor_name!r} of {module._get_name()} is not parametrized")
    functions = module.parametrizations[tensor_name]
    if functions.is_tensor:
        tensor = functions.original
        if leave_parametrized:
            _overwrite(tensor, getattr(module, tensor_name))
    elif leave_parametrized:
        value = getattr(module, tensor_name)
        first = functions.original0
        tensor = Parameter(value, first.requires_grad) if isinstance(first, Parameter) else value
    else:
        raise ValueError(f"{tensor_name!r} comes from several tensors, so it has no one original")
    plain = type_before_parametrizations(module)
    del module.parametrizations[tensor_name]
    module.__class__ = _class_with(plain, module.parametrizations)
    if not module.parametrizations:
        delattr(module, "parametrizations")
    _keep(module, tensor_name, tensor)
    return module


def transfer_parametrizations_and_params(
    from_module: Module, to_module: Model, tensor_name: str | None = None
) -> Model:
    """Makes `to_module` share the parametrizations and originals of one tensor, or of all."""
    names = list(from_module.parametrizations) if is_parametrized(from_module) else []
    for name in names if tensor_name is None or not names else [tensor_name]:
        functions = from_module.parametrizations[name]
        if not hasattr(to_module, name):
            setattr(to_module, name, Parameter(getattr(from_module, name)))
        for function in functions:
            register_parametrization(to_module, name, function)
        for source in functions._source_names():
            setattr(to_module.parametrizations[name], source, getattr(functions, source))
    return to_module
