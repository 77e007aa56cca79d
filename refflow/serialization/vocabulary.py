"""The allow-list: the names in PyTorch's pickles, and the functions that implement them here.

Their arguments come from an untrusted file, so each function validates them.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from refflow.core.tensor import Tensor, devices, dtypes
from refflow.core.tensor.base import new_uninitialised
from refflow.core.tensor.metadata import Size, layout, strided
from refflow.core.tensor.storage import Storage
from refflow.core.tensor.tensor import wrap
from refflow.nn.parameter import Parameter
from refflow.ops.creation.storages import TypedStorage
from refflow.ops.sparse.construction import check_parts
from refflow.ops.sparse.tensor import COO, INDEX_NAMES, Pattern, assemble
from refflow.serialization.source import CheckpointError, corrupt

STORAGE_NAMES = {
    dtypes.BY_METHOD[prefix.lower()]: f"{prefix}Storage"
    for prefix in "Bool Byte Char Short Int Long Half BFloat16 Float Double".split()  # noqa: SIM905
} | {dtypes.complex64: "ComplexFloatStorage", dtypes.complex128: "ComplexDoubleStorage"}


class StorageClass(NamedTuple):
    """Stands for a storage class such as `torch.FloatStorage`."""

    dtype: dtypes.dtype


def _tensor(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any,
    hooks: Any,
    dtype: Any,
    bits: Any = None,
) -> Tensor:
    if not isinstance(storage, TypedStorage) or not isinstance(dtype, dtypes.dtype):
        raise corrupt("a tensor lacks its storage or its dtype")
    shape, strides, bits = tuple(shape), tuple(strides), bits or {}
    if {type(each) for each in (offset, *shape, *strides)} != {int}:
        raise corrupt("a tensor's offset, sizes and strides must be integers")
    conj, neg = bool(bits.get("conj")) and dtype.is_complex, bool(bits.get("neg"))
    geometry = strided(shape, strides, dtype, storage.device, conj, neg)
    start, memory = offset * dtype.itemsize, storage._storage
    if not 0 <= start < 2**63 or (geometry.numel and start + geometry.nbytes > memory.nbytes):
        raise corrupt(f"{geometry} at byte {start} exceeds its storage of {memory.nbytes} bytes")
    made = wrap(memory, start, geometry)
    return made.requires_grad_() if requires_grad else made


def _typed_tensor(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    bits: Any = None,
) -> Tensor:
    dtype = getattr(storage, "dtype", None)
    return _tensor(storage, offset, shape, strides, requires_grad, hooks, dtype, bits)


def _meta_tensor(dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> Tensor:
    unbounded = TypedStorage._of(Storage(2**63 - 1), devices.META, dtype)
    made = _tensor(unbounded, 0, shape, strides, requires_grad, None, dtype)
    made._storage.nbytes = made._desc.nbytes
    return made


def _sparse_tensor(kind: Any, parts: Any) -> Tensor:
    if kind not in INDEX_NAMES:
        raise CheckpointError(f"it holds a {kind} tensor, which refflow lacks; save it as CSR")
    count = len(INDEX_NAMES[kind])
    indices, (values, shape, *flags) = tuple(parts[:count]), parts[count:]
    if not all(type(part) is Tensor for part in (*indices, values)):
        raise corrupt("a sparse tensor is not made from tensors")
    pattern = Pattern(kind, indices, bool(flags and flags[0]))
    try:  # A legacy file fills its tensors later, so only their shapes can be checked here.
        check_parts(pattern, values, tuple(shape), reads_indices=False)
    except RuntimeError as error:
        raise corrupt(f"the parts of a sparse tensor do not match: {error}") from None
    made = assemble(pattern, values, shape)
    # A matrix of whole rows is how an embedding's gradient is saved.
    made._reads_as_dense = kind is COO and (pattern.indexed_dim, made.ndim) == (1, 2)
    return made


def _parameter(data: Any, requires_grad: Any, hooks: Any, state: Any = None) -> Tensor:
    return _with_state(Parameter(data, requires_grad), state)


def _subclass(function: Any, kind: Any, arguments: Any, state: Any) -> Tensor:
    if function not in (_tensor, _typed_tensor, _meta_tensor) or not issubclass(kind, Tensor):
        raise corrupt("a subclass of Tensor is not made from a tensor")
    plain = function(*arguments)
    made: Tensor = new_uninitialised(kind)
    made._become(plain)
    return _with_state(made.requires_grad_(plain.requires_grad), state)


def _with_state(tensor: Tensor, state: Any) -> Tensor:
    if state is not None and hasattr(type(tensor), "__setstate__"):
        tensor.__setstate__(state)  # type: ignore[attr-defined]
    else:
        set_attributes(tensor, state, reserved=Tensor)
    return tensor


def set_attributes(target: Any, state: Any, reserved: type = object) -> None:
    """Applies a pickled state. None of its names may shadow a member of `reserved`."""
    plain, slots = state if isinstance(state, tuple) else (state, None)
    for name in (*(plain or ()), *(slots or ())):
        if hasattr(reserved, name):
            raise corrupt(f"it sets {reserved.__name__}.{name}")
    if plain:
        vars(target).update(plain)
    for name, value in (slots or {}).items():
        setattr(target, name, value)


def _bytes(text: str = "", encoding: str = "latin1") -> bytes:
    # Looking up another encoding would import its module.
    if encoding not in ("latin1", "latin-1"):
        raise corrupt(f"bytes are in the encoding {encoding!r}")
    return text.encode("latin1")


def _bytearray(content: Any = b"", *encoding: str) -> bytearray:
    return bytearray(content if isinstance(content, bytes) else _bytes(content, *encoding))


def _collection(kind: type) -> Callable[..., Any]:
    """Returns a constructor that accepts only literals. An expanded tensor could be endless."""

    def make(items: Any = ()) -> Any:
        if not isinstance(items, list | tuple | dict):
            raise corrupt(f"a {kind.__name__} is made from a {type(items).__name__}")
        return kind(items)

    return make


_BUILTINS = {
    "set": _collection(set),
    "frozenset": _collection(frozenset),
    "complex": complex,
    "bytes": _bytes,
    "bytearray": _bytearray,
}

TORCH_NAMES: dict[str, Any] = {
    "torch._utils._rebuild_tensor": _typed_tensor,
    "torch._utils._rebuild_tensor_v2": _typed_tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_sparse_tensor": _sparse_tensor,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.serialization._get_layout": lambda name: layout[name.removeprefix("torch.")],
    "torch.Tensor": Tensor,
    "torch.nn.parameter.Parameter": Parameter,
    "torch.Size": Size,
    "torch.device": devices.device,
    "torch.storage.UntypedStorage": StorageClass(dtypes.uint8),
    **{f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()},
    **{
        f"{module}.{name}": StorageClass(dtype)
        for dtype, name in STORAGE_NAMES.items()
        for module in ("torch", "torch.cuda")
    },
}

ALLOWED: dict[str, Any] = {
    **TORCH_NAMES,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "_codecs.encode": _bytes,
    **{f"builtins.{name}": make for name, make in _BUILTINS.items()},
}

added: dict[str, Any] = {}
"""The objects that the program has added to the allow-list, by their names in a file."""


def lacking(path: str) -> CheckpointError:
    return CheckpointError(f"it uses {path}, which refflow lacks")


def _by_name(entries: Iterable[Any]) -> dict[str, Any]:
    pairs = (
        each if isinstance(each, tuple) else (each, f"{each.__module__}.{each.__qualname__}")
        for each in entries
    )
    return {name: value for value, name in pairs}


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Allows these classes and functions in files. `(object, "module.name")` sets an
    object's name.
    """
    added.update(_by_name(safe_globals))


def get_safe_globals() -> list[Any]:
    """Returns the objects that have been added to the allow-list."""
    return list(added.values())


def clear_safe_globals() -> None:
    """Removes every object that has been added to the allow-list."""
    added.clear()


class safe_globals:
    """Applies `add_safe_globals` until the end of a `with` block."""

    def __init__(self, safe_globals: Iterable[Any]) -> None:
        self._entries = _by_name(safe_globals)

    def __enter__(self) -> None:
        self._before = {name: added[name] for name in self._entries if name in added}
        added.update(self._entries)

    def __exit__(self, *error: object) -> None:
        for name in self._entries:
            added.pop(name, None)
        added.update(self._before)
