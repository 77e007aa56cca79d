"""The class of sparse tensors, and the table that gives each op its sparse form."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn, TypeVar

from refflow.core.dispatch import outputs
from refflow.core.dispatch.op import OPS, Op, prefix_error
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor, printing
from refflow.core.tensor.base import new_uninitialised
from refflow.core.tensor.metadata import dense, layout
from refflow.core.tensor.promotion import can_cast
from refflow.core.tensor.storage import Array, Storage
from refflow.core.trees import replace_tensors, tensors_in

COO, CSR, CSC = layout.sparse_coo, layout.sparse_csr, layout.sparse_csc
INDEX_NAMES = {
    COO: ("indices",),
    CSR: ("crow_indices", "col_indices"),
    CSC: ("ccol_indices", "row_indices"),
}

Rule = Callable[..., Any]
Function = TypeVar("Function", bound=Rule)

RULES: dict[Op, Rule] = {}
"""The sparse form of each op. It takes the op's arguments, of which at least one is sparse."""

IN_PLACE_RULES: dict[Op, Rule] = {}
"""In-place forms that do not just assign the result of the op. They may return `NotImplemented`."""


class Pattern(NamedTuple):
    """Says which elements of a sparse tensor are stored."""

    layout: layout
    indices: tuple[Tensor, ...]  # The tensors that `INDEX_NAMES` lists.
    is_coalesced: bool = False  # Whether COO indices are known to be sorted and distinct.

    @property
    def batch_dim(self) -> int:
        return 0 if self.layout is COO else self.indices[0].ndim - 1

    @property
    def indexed_dim(self) -> int:
        """The number of dims before the dense ones."""
        return len(self.indices[0]) if self.layout is COO else self.batch_dim + 2

    def map(self, function: Callable[[Tensor], Tensor]) -> Pattern:
        return self._replace(indices=tuple(map(function, self.indices)))


class SparseTensor(Tensor):
    """A tensor that stores only some of its elements. All others are zero."""

    _is_sparse_layout = _overrides_data = True
    _pattern: Pattern
    _stored: Tensor  # The values. They have no autograd history; the sparse tensor has it.
    # An op with no sparse form reads an embedding's gradient as dense, instead of raising.
    _reads_as_dense = False

    def _hold(self, pattern: Pattern, values: Tensor, shape: Sequence[int]) -> None:
        self._pattern, self._stored = pattern, values
        self._desc = dense(tuple(shape), values.dtype, values.device)
        self._storage, self._counter = Storage(self._desc.nbytes), values._counter

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        operands = [x for x in tensors_in(given) if isinstance(x, SparseTensor)]
        is_lenient = all([x._reads_as_dense for x in operands])
        try:
            result = _run_rule(func, args, dict(given[1]))
        except Exception as error:
            if is_lenient and isinstance(error, NotImplementedError):
                return _run_as_dense(func, given)
            prefix_error(error, func.__name__)
            raise
        if is_lenient and isinstance(result, SparseTensor):
            result._reads_as_dense = True
        return result

    @property
    def layout(self) -> layout:
        return self._pattern.layout

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.layout is COO

    @property
    def is_sparse_csr(self) -> bool:  # type: ignore[override]
        return self.layout is CSR

    def _nnz(self) -> int:
        return self._stored.shape[self._pattern.batch_dim]

    def _indices(self) -> Tensor:
        return require_layout(self, COO)._pattern.indices[0]

    def _values(self) -> Tensor:
        return self._stored._alias()

    def _coalesced_(self, coalesced: bool) -> Tensor:
        self._pattern = require_layout(self, COO)._pattern._replace(is_coalesced=coalesced)
        return self

    # Aliases

    def _alias_as(self, cls: Any) -> Any:
        alias: SparseTensor = new_uninitialised(_sparse_subclass(cls))
        alias._set_memory(self._storage, 0, self._desc, self._counter)
        self._shallow_copy_to(alias)
        return alias

    def _alias(self) -> SparseTensor:
        alias: SparseTensor = self._alias_as(Tensor)
        return alias

    def _shallow_copy_to(self, other: Tensor) -> None:
        if not isinstance(other, SparseTensor):
            raise RuntimeError("the data of a dense tensor cannot be replaced with sparse data")
        other._hold(self._pattern, self._stored, self.shape)
        other._reads_as_dense = self._reads_as_dense

    @property
    def data(self) -> Tensor:
        return self._alias()

    @data.setter
    def data(self, other: Tensor) -> None:
        require_layout(other, self.layout)._shallow_copy_to(self)

    # Access to the values

    def _numbers(self) -> Array:
        return self.detach().to_dense()._numbers()

    def item(self) -> Any:
        return self.detach().to_dense().item() if self.numel() == 1 else super().item()

    def numpy(self, *, force: bool = False) -> Array:
        if not self._reads_as_dense:
            raise TypeError(f"numpy(): the tensor is {self.layout.name}; call to_dense() first")
        return _read_only_dense(self).numpy(force=force)

    def _refuse_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"a {self.layout.name} tensor has no strided memory; its values do")

    data_ptr = __dlpack__ = as_subclass = _refuse_memory

    def is_contiguous(self, memory_format: Any = None) -> bool:
        return self._reads_as_dense

    def __repr__(self) -> str:
        parts = zip(INDEX_NAMES[self.layout], self._pattern.indices, strict=True)
        return printing.show_sparse(self, dict(parts, values=self._stored), self._nnz())

    def __reduce_ex__(self, protocol: Any) -> Any:
        name, indices, is_coalesced = self.layout.name, *self._pattern[1:]
        parts = name, indices, is_coalesced, self._stored, tuple(self.shape)
        kind = Tensor if type(self) is SparseTensor else type(self).__bases__[0]
        return rebuild, (kind, *parts, self.requires_grad, self._reads_as_dense)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the graph can be deep-copied; use detach()")
        copied = memo[id(self)] = rebuild(*copy.deepcopy(self.__reduce_ex__(2)[1], memo))
        copied._grad = copy.deepcopy(self._grad, memo)
        return copied


@cache
def _sparse_subclass(cls: Any) -> Any:
    """Returns the sparse variant of a class such as `Parameter`."""
    if cls is Tensor or issubclass(cls, SparseTensor):
        return SparseTensor if cls is Tensor else cls
    members = {"__torch_function__": vars(SparseTensor)["__torch_function__"]}
    return type(cls.__name__, (cls, SparseTensor), members)


def assemble(pattern: Pattern, values: Tensor, shape: Sequence[int]) -> SparseTensor:
    """Returns a sparse tensor that shares these parts. Nothing is checked or recorded."""
    made, values = new_uninitialised(SparseTensor), values._alias()
    made._set_memory(values._storage, 0, values._desc, values._counter)
    made._hold(pattern, values, shape)
    return made


def rebuild(
    kind: type[Tensor],
    layout_name: str,
    indices: tuple[Tensor, ...],
    is_coalesced: bool,
    values: Tensor,
    shape: tuple[int, ...],
    requires_grad: bool,
    reads_as_dense: bool,
) -> Tensor:
    """Pickles call this function, so its parameters must not change."""
    made = assemble(Pattern(layout[layout_name], indices, is_coalesced), values, shape)
    made._reads_as_dense = reads_as_dense
    return Tensor._make_subclass(kind, made, requires_grad)


def require_layout(x: Tensor, *layouts: layout) -> SparseTensor:
    """Returns `x` if it has one of the layouts, or any sparse layout if none is given."""
    if not isinstance(x, SparseTensor) or (layouts and x.layout not in layouts):
        wanted = " or ".join([each.name for each in layouts]) or "sparse"
        raise RuntimeError(f"the tensor must be {wanted}, not {x.layout.name}")
    return x


def implements(*names: str) -> Callable[[Function], Function]:
    """Registers a function as the sparse form of these ops."""

    def register(rule: Function) -> Function:
        RULES.update({OPS[name]: rule for name in names})
        return rule

    return register


def _writes(func: Any) -> bool:
    name: str = func.__name__
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _run_rule(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    entry: Op | None = getattr(func, "op", None)
    # The ops that this package declares take sparse arguments as they are.
    is_own = entry is not None and entry.body.__module__.startswith(f"{__package__}.")
    if entry is None or not (is_own or entry in RULES):
        layouts = {x.layout.name for x in tensors_in((args, kwargs)) if x._is_sparse_layout}
        raise NotImplementedError(
            f"this op has no form for {' or '.join(sorted(layouts))} tensors; call to_dense() first"
        )
    out = kwargs.pop("out", None) if entry.out else None
    # The check of a factory's `layout` accepts only `strided`.
    has_layout = "layout" in entry.parameters.annotations and "layout" in kwargs
    unchecked = {"layout": kwargs.pop("layout")} if has_layout else {}
    args, kwargs = entry.parameters.convert(args, kwargs)
    kwargs |= unchecked
    rule = RULES.get(entry, entry.body)
    if out is not None:
        return _fill_out(out, rule(*args, **kwargs))
    is_in_place = _writes(func)
    if "inplace" in entry.parameters.positional and len(args) > 1:
        is_in_place = args.pop()
    if not is_in_place:
        return rule(*args, **kwargs)
    if entry in IN_PLACE_RULES:
        result = IN_PLACE_RULES[entry](*args, **kwargs)
        if result is not NotImplemented:
            return result
    return assign(args[0], rule(*args, **kwargs), func.__name__ in ("t_", "transpose_"))


def _fill_out(out: Tensor, result: Tensor) -> Tensor:
    if result.requires_grad:
        raise RuntimeError("out= does not support gradients, but an argument requires grad")
    if not isinstance(out, SparseTensor) and out.shape != result.shape:
        out.resize_(result.shape)
    return assign(out, result, reshapes=True)


def assign(target: Tensor, result: Tensor, reshapes: bool = False) -> Tensor:
    """Gives `target` the elements and the history of `result`."""
    if not isinstance(target, SparseTensor):
        outputs.assign(target, result.to_dense())
        return target
    if not isinstance(result, SparseTensor):
        raise NotImplementedError(
            f"a dense result cannot be written to a {target.layout.name} tensor"
        )
    if not reshapes and result.shape != target.shape:
        found, wanted = tuple(result.shape), tuple(target.shape)
        raise RuntimeError(f"a result of shape {found} cannot be written to shape {wanted}")
    if not can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"a result of {result.dtype.name} cannot be cast to {target.dtype.name}")
    is_recorded = is_grad_enabled() and (target.requires_grad or result.requires_grad)
    if is_recorded and target.requires_grad and target.is_leaf:
        raise RuntimeError("a leaf that requires grad cannot be changed in place")
    new = require_layout(result.to(target.device, target.dtype))
    if not is_recorded and new._pattern is target._pattern and new.shape == target.shape:
        target._stored.copy_(new._stored)  # Aliases, such as `detach()`, see this write.
        return target
    target._hold(new._pattern, new._stored, new.shape)
    if is_recorded:
        target._attach(new._current_edge())
    return target


def _read_only_dense(x: Tensor) -> Tensor:
    matrix = x.to_dense()
    matrix._storage.read_only = True  # A write to this copy would be lost.
    return matrix


def _run_as_dense(func: Any, given: Any) -> Any:
    """Runs an op on dense copies. If it writes to a sparse tensor, that takes over the result."""
    tensors = tensors_in(given)
    copies = [_read_only_dense(x) if x._is_sparse_layout else x for x in tensors]
    target = tensors[0]
    is_written = target._is_sparse_layout and _writes(func)
    if is_written:
        copies[0] = target.to_dense()
    args, kwargs = replace_tensors(given, copies)
    result = func(*args, **kwargs)
    if not is_written:
        return result
    return assign(target, copies[0].to_sparse(min(target.sparse_dim(), copies[0].ndim)), True)
