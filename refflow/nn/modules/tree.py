"""The part of `Module` that registers parameters, buffers and submodules, and iterates
over them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from refflow.core.tensor import Tensor
from refflow.nn.modules import global_hooks
from refflow.nn.parameter import Buffer, Parameter

if TYPE_CHECKING:
    from refflow.nn.modules.module import Module

_TABLES = ("_parameters", "_buffers", "_modules")


class _Shortcut:
    """A descriptor that finds a registered member without going through `__getattr__`.

    Python builds an `AttributeError` before it calls `__getattr__`, which costs several times as
    much as the lookup. The descriptor holds no value of its own. If the module's tables lack the
    name, it behaves as if it did not exist.
    """

    __slots__ = ("name", "owner", "table")

    def __init__(self, owner: type, table: str, name: str) -> None:
        self.owner, self.table, self.name = owner, table, name

    def __get__(self, module: Any, kind: Any = None) -> Any:
        if type(module) is self.owner:  # A subclass may have its own `__getattr__`.
            try:
                return module.__dict__[self.table][self.name]
            except KeyError:
                pass
        return getattr(super(self.owner, kind if module is None else module), self.name)


class Tree:
    """Registers the parameters and modules that are assigned as attributes, in order."""

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _non_persistent_buffers_set: set[str]
    # Libraries evaluate a module's annotations, and `Module` is not defined here.
    if TYPE_CHECKING:
        _modules: dict[str, Module | None]

    def _blank_state(self) -> dict[str, Any]:
        """Returns the attributes that every module starts with. Each base class adds its own."""
        return {table: {} for table in _TABLES} | {"_non_persistent_buffers_set": set()}

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Adds a parameter. None reserves the name, for a parameter that is absent."""
        self._register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds a tensor that is not trained. It is saved in the `state_dict` if `persistent`."""
        self._register("_buffers", name, tensor, Tensor)
        self._non_persistent_buffers_set.discard(name)
        self._non_persistent_buffers_set.update([] if persistent else [name])

    def add_module(self, name: str, module: Module | None) -> None:
        self._register("_modules", name, module, Tree)

    register_module = add_module

    def _register(
        self, table: str, name: str, value: Any, kind: type, must_be_new: bool = True
    ) -> None:
        if table not in vars(self):
            raise AttributeError(f"cannot set {name!r} before Module.__init__() has been called")
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {type(name).__name__}")
        if value is not None and not isinstance(value, kind):
            wanted = "Module" if kind is Tree else kind.__name__
            raise TypeError(f"{name!r} must be a {wanted} or None, not {type(value).__name__}")
        if not name or "." in name:
            raise KeyError(f"a name cannot be empty or contain a dot, as {name!r} does")
        if must_be_new and name not in vars(self)[table] and hasattr(self, name):
            raise KeyError(f"the attribute {name!r} already exists")
        if kind is Parameter and isinstance(value, Parameter) and not value.is_leaf:
            raise ValueError(
                f"the parameter {name!r} must be a leaf; compute it in forward instead"
            )
        for hook in list(global_hooks.on_registration[table].values()):
            if (changed := hook(self, name, value)) is not None:
                value = changed
        vars(self)[table][name] = value

    def _table_with(self, name: str) -> str | None:
        return next((table for table in _TABLES if name in vars(self).get(table, ())), None)

    def __setattr__(self, name: str, value: Any) -> None:
        table = wanted = self._table_with(name)
        if isinstance(value, Parameter):
            wanted = "_parameters"
        elif isinstance(value, Tree) and table != "_parameters":
            wanted = "_modules"
        elif table in (None, "_buffers") and isinstance(value, Buffer):
            wanted = "_buffers"
        if wanted is None:
            super().__setattr__(name, value)
            return
        if table != wanted and (table or name in vars(self)):
            Tree.__delattr__(self, name)
        if wanted == "_parameters":
            self.register_parameter(name, value)
        elif wanted == "_modules":
            # A wrapper's `__getattr__` may not work until its wrapped module has been set.
            self._register(wanted, name, value, Tree, must_be_new=False)
        elif isinstance(value, Buffer):
            self.register_buffer(name, value, value.persistent)
        else:
            self.register_buffer(name, value, name not in self._non_persistent_buffers_set)

    def __getattr__(self, name: str) -> Any:
        attributes, kind = self.__dict__, type(self)
        for table in _TABLES:
            if table in attributes and name in attributes[table]:
                if _takes_descriptor(kind, name):
                    setattr(kind, name, _Shortcut(kind, table, name))
                return attributes[table][name]
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")

    def __delattr__(self, name: str) -> None:
        if table := self._table_with(name):
            del vars(self)[table][name]
            self._non_persistent_buffers_set.discard(name)
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        members = [name for table in _TABLES for name in vars(self)[table] if name.isidentifier()]
        inherited = [name for name in super().__dir__() if hasattr(type(self), name)]
        return sorted({*inherited, *vars(self), *members})

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _once_each((name, m) for name, m in self._modules.items() if m is not None)

    def named_modules(
        self, memo: set[Any] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """Yields this module and its descendants with their dotted paths, parents first."""
        seen = set() if memo is None else memo
        if self in seen:
            return
        seen.update([self] if remove_duplicate else [])
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(seen, _joined(prefix, name), remove_duplicate)

    def _named_members(
        self,
        get_members_fn: Callable[[Any], Iterable[tuple[str, Any]]],
        prefix: str = "",
        recurse: bool = True,
        remove_duplicate: bool = True,
    ) -> Iterator[Any]:
        owners = (
            self.named_modules(prefix=prefix, remove_duplicate=remove_duplicate)
            if recurse
            else [(prefix, self)]
        )
        members = (
            (_joined(path, name), member)
            for path, owner in owners
            for name, member in get_members_fn(owner)
            if member is not None
        )
        return _once_each(members) if remove_duplicate else members

    def _named(self, table: str, prefix: str, recurse: bool, once: bool) -> Iterator[Any]:
        return self._named_members(lambda owner: vars(owner)[table].items(), prefix, recurse, once)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named("_buffers", prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Any:
        """Returns the module at a dotted path."""
        found = self
        for name in target.split(".") if target else ():
            found = getattr(found, name)
            if not isinstance(found, Tree):
                raise AttributeError(f"{name!r} in {target!r} is not a module")
        return found

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Puts a module at a dotted path. With `strict`, a module must already be there."""
        if not target or not isinstance(module, Tree):
            raise ValueError(
                f"set_submodule(): needs a path and a Module, not {target!r} and "
                f"{type(module).__name__}"
            )
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            parent.get_submodule(name)  # This raises unless a module is there.
        setattr(parent, name, module)

    def get_parameter(self, target: str) -> Parameter:
        path, _, name = target.rpartition(".")
        if not isinstance(found := getattr(self.get_submodule(path), name), Parameter):
            raise AttributeError(f"{target!r} is not a parameter")
        return found

    def get_buffer(self, target: str) -> Any:
        path, _, name = target.rpartition(".")
        if name not in (buffers := self.get_submodule(path)._buffers):
            raise AttributeError(f"{target!r} is not a buffer")
        return buffers[name]

    def apply(self, fn: Callable[[Any], object]) -> Self:
        """Calls `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self


def _takes_descriptor(kind: type[Tree], name: str) -> bool:
    """`Module` itself gets no descriptors, since they would shadow the mixins of its subclasses."""
    if kind.__module__ == "refflow.nn.modules.module" or kind.__getattr__ is not Tree.__getattr__:
        return False
    inherited = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
    return name not in vars(kind) and all(isinstance(x, _Shortcut) for x in inherited)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _once_each(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, member in pairs:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member
