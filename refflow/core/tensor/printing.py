"""Formats tensors as PyTorch does, with all elements in the same width and notation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refflow.core.interop import arrays
from refflow.core.tensor import dtypes
from refflow.core.tensor.promotion import dtype_of_number
from refflow.core.tensor.storage import Array
from refflow.core.tensor.tensor import TENSOR_TYPES, Tensor

_PREFIX = "tensor("


@dataclass(frozen=True)
class _Options:
    precision: int = 4
    threshold: float = 1000  # A tensor with more elements shows only its edges.
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {
    "default": _Options(),
    "short": _Options(precision=2, edgeitems=2),
    "full": _Options(threshold=math.inf),
}
_options = _Options()


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Changes how tensors print. The `profile` ("default", "short" or "full") is applied first."""
    global _options
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"set_printoptions(): unknown profile {profile!r}")
    given: dict[str, Any] = {
        "precision": precision,
        "threshold": threshold,
        "edgeitems": edgeitems,
        "linewidth": linewidth,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    _options = replace(_PROFILES[profile] if profile else _options, sci_mode=sci_mode, **changes)


class _Formatter:
    """Chooses one number format and width that suit all of `values`."""

    def __init__(self, values: Array) -> None:
        self.is_float = values.dtype.kind == "f"
        self.is_whole, self.is_scientific = True, False
        shown = values.ravel()
        if self.is_float:
            shown = shown[np.isfinite(shown) & (shown != 0)]
            if shown.size:
                least, most = float(np.abs(shown).min()), float(np.abs(shown).max())
                self.is_whole = bool((shown == np.ceil(shown)).all())
                self.is_scientific = most / least > 1000 or most > 1e8 or least < 1e-4
            if _options.sci_mode is not None:
                self.is_scientific = _options.sci_mode
        self.width = max((len(self.bare(number)) for number in shown.tolist()), default=1)

    def bare(self, number: float) -> str:
        if not self.is_float:
            return str(number)
        if self.is_scientific or not self.is_whole:
            return f"{number:.{_options.precision}{'e' if self.is_scientific else 'f'}}"
        return f"{number:.0f}" + "." * math.isfinite(number)

    def __call__(self, number: float) -> str:
        return self.bare(number).rjust(self.width)


class _ComplexFormatter:
    def __init__(self, values: Array) -> None:
        self.real, self.imag = _Formatter(values.real), _Formatter(values.imag)
        self.width = self.real.width + self.imag.width + 1

    def __call__(self, number: complex) -> str:
        imag = self.imag.bare(number.imag)
        return f"{self.real(number.real)}{'' if imag.startswith('-') else '+'}{imag}j"


def _body(tensor: Tensor, margin: int) -> str:
    values, edge = arrays.memory_of(tensor), _options.edgeitems
    is_cut = [tensor.numel() > _options.threshold and size > 2 * edge for size in tensor.shape]
    kept = [
        np.r_[:edge, n - edge : n] if cut else range(n)
        for n, cut in zip(values.shape, is_cut, strict=True)
    ]
    values = arrays.cast(np.asarray(values[np.ix_(*kept)]), dtypes.widest(tensor.dtype))
    values = arrays.apply_bits(values, tensor._desc)
    write = _ComplexFormatter(values) if tensor.is_complex() else _Formatter(values)

    def nested(rows: Any, dim: int) -> str:
        if dim == tensor.ndim:
            return write(rows)
        items = [nested(row, dim + 1) for row in rows]
        is_innermost, indent = dim == tensor.ndim - 1, margin + dim
        if is_cut[dim]:
            items.insert(edge, " ..." if is_innermost and edge else "...")
        if is_innermost:
            fit = max(1, (_options.linewidth - indent) // (write.width + 2))
            items = [", ".join(items[i : i + fit]) for i in range(0, len(items), fit)]
        gap = "\n" * max(tensor.ndim - dim - 1, 1)
        return "[" + f",{gap}{' ' * (indent + 1)}".join(items) + "]"

    return nested(values.tolist(), 0)


def _suffixes(tensor: Tensor) -> list[str]:
    """Returns the suffixes, such as the dtype and the device, that follow the elements."""
    suffixes = [] if tensor.is_cpu else [f"device='{tensor.device}'"]
    has_elements = tensor.numel() > 0 and not tensor.is_meta
    if not has_elements and (tensor.is_meta or tensor.ndim != 1):
        suffixes.append(f"size={tuple(tensor.shape)}")
    evident = (0.0, 0j, 0, False) if has_elements else (0.0,)
    if tensor.dtype not in map(dtype_of_number, evident):
        suffixes.append(f"dtype={tensor.dtype}")
    return suffixes + _autograd_suffixes(tensor)


def _autograd_suffixes(tensor: Tensor) -> list[str]:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # Autograd can no longer track this view.
        return ["grad_fn=<Invalid>"]
    if node is not None:
        return [f"grad_fn=<{node.name()}>"]
    return ["requires_grad=True"] if tensor.requires_grad else []


def _elements(tensor: Tensor, margin: int) -> str:
    return "..." if tensor.is_meta else _body(tensor, margin) if tensor.numel() else "[]"


def show(tensor: Tensor) -> str:
    prefix = _PREFIX if type(tensor) in TENSOR_TYPES else f"{type(tensor).__name__}("
    return _finish(prefix + _elements(tensor, len(prefix)), _suffixes(tensor), len(prefix))


def show_sparse(tensor: Tensor, parts: dict[str, Tensor], nnz: int) -> str:
    """Formats a sparse tensor as its indices and values."""
    margin, lines = len(_PREFIX), []
    for name, part in parts.items():
        start = f"{name}={_PREFIX}"
        size = f", size={tuple(part.shape)}" if part.is_meta or not part.numel() else ""
        lines.append(f"{start}{_elements(part, margin + len(start))}{size})")
    suffixes = [] if tensor.is_cpu else [f"device='{tensor.device}'"]
    suffixes += [f"size={tuple(tensor.shape)}", f"nnz={nnz}"]
    if tensor.dtype not in map(dtype_of_number, (0.0, 0j, 0, False)):
        suffixes.append(f"dtype={tensor.dtype}")
    suffixes += [f"layout={tensor.layout}", *_autograd_suffixes(tensor)]
    text = _PREFIX + f",\n{' ' * margin}".join(lines)
    return _finish(text, suffixes, margin, on_new_line=tensor.is_sparse)


def _finish(text: str, suffixes: list[str], margin: int, on_new_line: bool = False) -> str:
    used = len(text.rpartition("\n")[2]) + 2  # Count the closing bracket and one spare column.
    for at, suffix in enumerate(suffixes):
        if used + len(suffix) + 2 > _options.linewidth or (on_new_line and not at):
            text, used = f"{text},\n{' ' * margin}{suffix}", margin + len(suffix)
        else:
            text, used = f"{text}, {suffix}", used + len(suffix) + 2
    return text + ")"
